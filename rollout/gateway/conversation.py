"""Answers one agent's requests: enforces the episode's limits, generates each reply, and records its tokens."""

import asyncio
import contextvars
import pickle
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from rollout.args import Args
from rollout.client.request import Generation, PromptTooLong, listening
from rollout.gateway.apis.api import ResponseStore
from rollout.gateway.messages import Chat, Json, Reply, RequestError, as_message
from rollout.gateway.parsing import ReplyParser, choose_format, hidden_tokens
from rollout.gateway.template import Template
from rollout.gateway.trajectory import Prompt, Trajectory
from rollout.sample import Sample
from rollout.templating.messages import PromptError

# No real text averages more characters per token. A longer prompt is refused without being tokenized.
CHARACTERS_PER_TOKEN = 32
MAX_STOP_TEXTS = 64
MAX_STOP_TEXT_CHARACTERS = 1024
UNLIMITED = 2**63


class ChatFormat:
    """How one model's chats are rendered, and how its replies are parsed. All of a run's episodes share one."""

    def __init__(self, tokenizer: Any, template_variables: Mapping[str, Any], tool_parser: str) -> None:
        self.template = Template(tokenizer, template_variables)
        self.reply_format: Json = choose_format(tool_parser, tokenizer, self.template)
        self.hidden_tokens = hidden_tokens(tokenizer, self.reply_format)


def chat_format(args: Args) -> ChatFormat:
    """Return the policy's `ChatFormat`. It is cached, because building one copies the tokenizer."""
    template = str(getattr(args.tokenizer, "chat_template", None))
    return _chat_format(args.tokenizer, template, pickle.dumps(args.chat_template_kwargs), args.gateway.tool_parser)


@lru_cache(maxsize=8)
def _chat_format(tokenizer: Any, template: str, pickled_variables: bytes, tool_parser: str) -> ChatFormat:
    """`template` and the pickling serve only as the cache's key."""
    return ChatFormat(tokenizer, pickle.loads(pickled_variables), tool_parser)


class Conversation:
    """One agent's episode, as the gateway sees it.

    Its methods must run on the background event loop. Its requests use the `RequestContext` in which it was created.
    """

    def __init__(self, args: Args, chat_format: ChatFormat, sampling_params: Mapping[str, Any]) -> None:
        self._args = args
        self._chat_format = chat_format
        self._params = {"temperature": args.temperature, **sampling_params}
        if stop_tokens := chat_format.template.stop_tokens:
            self._params["stop_token_ids"] = [*(self._params.get("stop_token_ids") or ()), *stop_tokens]
        self._context_variables = contextvars.copy_context()
        self._generating: set[asyncio.Task[None]] = set()  # One task for each reply that is under way.
        self._tokens_left = args.max_episode_tokens or UNLIMITED
        self._max_reply_tokens = self._params.get("max_new_tokens") or args.max_new_tokens
        self._has_ended = False
        self._has_sent_empty_reply = False
        self.key = f"sk-{secrets.token_hex(24)}"
        """The API key that the agent must present."""
        self.trajectory = Trajectory(chat_format.template)
        self.response_store = ResponseStore()
        self.turns = 0
        """How many replies the model has begun."""
        self.limit: str | None = None
        """The name of the setting whose limit ended the episode, or was reached by the latest request."""
        self.last_reply: Sample | None = None
        """A sample whose response is the latest reply, and whose prompt is all that came before it."""
        self.failure: Exception | None = None
        """The first error that was Tandem's or a server's, and not the agent's."""

    @property
    def status(self) -> Sample.Status:
        return Sample.Status.TRUNCATED if self.limit else Sample.Status.COMPLETED

    def record_limit(self, limit: str | None) -> None:
        """Record which limit the latest request reached, if any. Once the episode has ended, its limit stays."""
        if not self._has_ended:
            self.limit = limit

    async def end(self, limit: str | None = None) -> None:
        """End the episode. Replies that are under way are cut short, and keep the tokens sampled so far."""
        self.record_limit(limit or self.limit)
        self._has_ended = True
        tasks = list(self._generating)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def count_tokens(self, chat: Chat) -> int:
        prompt = await asyncio.to_thread(self._prompt, chat, None)
        return len(prompt.tokens)

    def _prompt(self, chat: Chat, context_length: int | None) -> Prompt:
        """Render and tokenize a request. Raises `RequestError` if it is invalid, or leaves no room for a reply."""
        if not chat.messages:
            raise RequestError("invalid", "The request has no messages.")
        last = chat.messages[-1]
        can_continue = last.role == "assistant" and not last.calls
        chat = replace(chat, prefilled=can_continue and (chat.prefilled or not self.trajectory.has_finished(last)))
        try:
            text = self._chat_format.template.text(chat)
        except PromptError as error:
            raise RequestError("invalid", str(error)) from error
        if context_length and len(text) > context_length * CHARACTERS_PER_TOKEN:
            raise RequestError("overflow", f"{len(text) // CHARACTERS_PER_TOKEN} tokens > {context_length - 1} maximum")
        prompt = self.trajectory.prompt(chat, text)
        if context_length and len(prompt.tokens) >= context_length:
            raise RequestError("overflow", f"{len(prompt.tokens)} tokens > {context_length - 1} maximum")
        return prompt

    async def answer(self, chat: Chat) -> tuple[Reply, asyncio.Task[None] | None]:
        """Start a reply, and return it with the task that generates it. Cancelling the task cuts the reply short."""
        chat.stop = list(filter(None, chat.stop))
        if len(chat.stop) > MAX_STOP_TEXTS or any(len(stop) > MAX_STOP_TEXT_CHARACTERS for stop in chat.stop):
            raise RequestError(
                "invalid", f"At most {MAX_STOP_TEXTS} stop texts of {MAX_STOP_TEXT_CHARACTERS} characters are allowed."
            )
        if await self._is_over():
            return self._reply_after_end(), None
        prompt = await asyncio.to_thread(self._prompt, chat, self._args.max_total_tokens)
        if await self._is_over():  # Another request may have used up the episode meanwhile.
            return self._reply_after_end(), None

        self.turns += 1
        allowed_by = {
            "max_episode_tokens": self._tokens_left,
            "max_new_tokens": self._max_reply_tokens,
            "max_total_tokens": (self._args.max_total_tokens or UNLIMITED) - len(prompt.tokens),
        }
        tightest = min(allowed_by, key=allowed_by.__getitem__)
        max_tokens = min(allowed_by[tightest], chat.max_tokens or UNLIMITED)
        limit = (
            tightest if max_tokens == allowed_by[tightest] else None
        )  # The agent's own max_tokens is no limit of ours.
        self._tokens_left -= max_tokens  # They are reserved now, because other requests may arrive meanwhile.
        reply = Reply(len(prompt.tokens))
        task = asyncio.create_task(
            self._generate(prompt, reply, max_tokens, limit), context=self._context_variables.copy()
        )
        self._generating.add(task)
        task.add_done_callback(self._generating.discard)
        await asyncio.sleep(0)  # Let the task start. If it were cancelled before that, its reply would never end.
        return reply, task

    async def _is_over(self) -> bool:
        """Return whether the episode has ended. It ends here if it has no turns or tokens left."""
        # Replies under way may give back some of the tokens that were reserved for them.
        while self._generating and self._tokens_left < self._max_reply_tokens:
            await asyncio.wait(self._generating, return_when=asyncio.FIRST_COMPLETED)
        if not self._has_ended and (self.turns >= self._args.max_turns or not self._tokens_left):
            self.limit = "max_turns" if self._tokens_left else "max_episode_tokens"
            self._has_ended = True
        return self._has_ended

    def _reply_after_end(self) -> Reply:
        """Answer the first request after the episode's end with an empty reply, and refuse any later one.

        An empty reply has no tool calls, so the usual agent loop ends, and the agent goes on to compute its reward.
        """
        if self._has_sent_empty_reply:
            raise RequestError("limit", f"The episode has reached rollout.{self.limit}.")
        self._has_sent_empty_reply = True
        reply = Reply(0)
        reply.end("stop")
        return reply

    async def _generate(self, prompt: Prompt, reply: Reply, max_tokens: int, limit: str | None) -> None:
        """Stream sampled tokens into `reply`. `limit` names the setting that `max_tokens` comes from, if one does."""
        reply_format = self._chat_format.reply_format
        hidden = self._chat_format.hidden_tokens
        parser = ReplyParser(self._args.tokenizer, reply_format, hidden, prompt.chat, prompt.text)
        generation = Generation()

        def on_tokens(so_far: Generation) -> None:
            nonlocal generation
            generation = so_far
            if not so_far.finish_reason:
                reply.add(parser.feed(so_far.tokens[reply.sampled_tokens :]))
                reply.sampled_tokens = len(so_far.tokens)

        try:
            params = self._params | {"max_new_tokens": max_tokens, "stop": prompt.chat.stop}
            with listening(on_tokens), suppress(asyncio.CancelledError):
                generation = await self._args.servers.generate(prompt.tokens, params)
            self._finish_reply(prompt, reply, parser, generation)
            self.record_limit(limit if generation.finish_reason == "length" else None)
        except PromptTooLong as error:
            reply.fail(RequestError("overflow", str(error)))
        except Exception as error:
            self.failure = self.failure or error
            reply.fail(RequestError("internal", f"{type(error).__name__}: {error}"))
        finally:
            self._tokens_left += max_tokens - len(generation.tokens)

    def _finish_reply(self, prompt: Prompt, reply: Reply, parser: ReplyParser, generation: Generation) -> None:
        """Parse the rest of the reply, end it, and record its tokens for training."""
        tokens = generation.tokens
        was_cut = generation.finish_reason != "stop"
        reply.add(parser.finish(tokens[reply.sampled_tokens :], was_cut))
        reply.sampled_tokens = len(tokens)
        reply.stop_text = parser.stop_text
        message = as_message(reply.parts)
        if message.calls:
            reply.end("calls")
        elif parser.stop_text:
            reply.end("stop_text")
        else:
            reply.end("length" if was_cut else "stop")
        # The sampled tokens include the stop text, so a request continues them only if the agent puts that text back.
        sampled = as_message(parser.parts_with_stop_text()) if parser.stop_text else message
        self.trajectory.record(prompt, generation, sampled, ended_by_model=not (was_cut or parser.stop_text))
        agent_hung_up = not (generation.finish_reason or self._has_ended)
        if tokens and not agent_hung_up:
            self.last_reply = Sample(
                tokens=prompt.tokens + tokens, response_length=len(tokens), response=message.content
            )

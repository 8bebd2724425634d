"""What `rollout.top_p` and `rollout.top_k` imply for the rest of a run."""

import pytest

from bridge.errors import UserError
from rollout import Sample, open_buffer
from rollout.episodes.validation import StalenessBound
from rollout.scheduling.buffer_records import BufferLog, StartRecord
from rollout.scheduling.cursor import DataCursor
from rollout.scheduling.replay import read_samples
from tandem.config import RunConfig
from tandem.inputs.model import read_model, run_identity


@pytest.fixture
def configure(tiny, tmp_path):
    def configure(**rollout):
        model = {"path": str(tiny())}
        return RunConfig(run_dir=str(tmp_path), model=model, models={"judge": model}, rollout=rollout)

    return configure


@pytest.mark.parametrize(
    ("rollout", "reports"), [({"top_p": 0.8}, True), ({"top_k": 20}, True), ({"top_p": 1, "top_k": -1}, False)]
)
def test_only_the_policys_servers_report_kept_tokens_and_only_if_needed(configure, rollout, reports):
    groups = configure(**rollout).server_groups()
    assert (groups["server"].report_kept_tokens, groups["judge"].report_kept_tokens) == (reports, False)


def test_a_replay_at_top_p_refuses_a_sample_without_kept_tokens(configure, tmp_path):
    file = tmp_path / "1.jsonl"
    file.write_text(Sample(tokens=[1, 2], response_length=1, reward=1).to_json())
    assert len(read_samples(file, read_model(configure()).limits)) == 1
    with pytest.raises(UserError, match=r"line 1: With rollout\.top_p"):
        read_samples(file, read_model(configure(top_p=0.8)).limits)


def test_a_buffer_of_a_run_at_top_p_is_refused_by_a_run_without_it(configure, tmp_path):
    theirs, ours = (run_identity(config, read_model(config)) for config in (configure(top_p=0.8), configure()))
    with open_buffer(str(tmp_path / "buffer.jsonl")) as buffer:
        start = StartRecord(run=theirs, bound=StalenessBound(max_staleness=0), cursor=DataCursor())
        BufferLog(buffer, theirs).write(start)
        with pytest.raises(UserError, match=r"a run with rollout\.top_p = 0\.8"):
            BufferLog(buffer, ours).read_tail()

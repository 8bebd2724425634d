"""Reads a model in HuggingFace's folder format, one tensor or slice at a time."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from bridge.errors import UserError
from bridge.hf import mxfp4
from bridge.hf.expert_layouts import TensorPart, parts_of
from bridge.hf.fp8 import FP8, SCALES
from bridge.hf.moonlight_tokenizer import converted_files
from bridge.hf.tensor_names import architecture_of, is_multi_token
from bridge.models.architecture import fp8_block, is_mxfp4, read_architecture
from bridge.models.multi_token import TRAINED, with_multi_token
from bridge.models.names import (
    EMBEDDING,
    HEAD,
    Parameter,
    Shape,
    check_tensors,
    is_derived,
    model_parameters,
    prefixed,
    tensor_shapes,
)

CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
CHAT_TEMPLATE = "chat_template.jinja"
# The files that turn images, video and audio into a tower's input.
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
# The code that a config's `auto_map` names, for programs that load it with `trust_remote_code`.
MODEL_CODE = ("configuration_*.py", "modeling_*.py")
# A model's "companion" files: all that it needs besides its weights, such as the config and the tokenizer.
COMPANIONS = (
    CONFIG,
    "generation_config.json",
    "tokenizer*.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "tiktoken.model",
    "tokenization_*.py",
    *PROCESSOR_FILES,
    *MODEL_CODE,
)
FLOAT_DTYPES = {"BF16": np.dtype(ml_dtypes.bfloat16), "F16": np.dtype("float16"), "F32": np.dtype("float32")}
FLOAT_DTYPES |= {"F8_E4M3": FP8}
# A tensor that is only copied from a model to its export, and never trained, may also have one of these dtypes.
OTHER_DTYPES = {"F64": "float64", "BOOL": "bool"}
OTHER_DTYPES |= {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
# GLM's later models keep their multi-token layers in a file of their own.
WEIGHT_FILES = ("model*.safetensors", "mtp*.safetensors")
LFS_POINTER = b"version https://git-lfs"


class StoredTensor(NamedTuple):
    """Locates one tensor's bytes in a safetensors file."""

    file: Path
    dtype: str  # As safetensors names it.
    shape: Shape
    start: int  # The offset in the file, in bytes.
    source: str  # The name in the file. For an expert, this may be the name of the fused tensor that contains it.
    packed: tuple["StoredTensor", "StoredTensor"] | None = None  # Its blocks and scales, if it is stored in MXFP4.


def read_header(file: Path) -> dict[str, StoredTensor]:
    """Locate every tensor in a safetensors file.

    The library only validates the file. It does not expose offsets, and would parse megabytes of header for each read.
    """
    try:
        with safe_open(file, "numpy", backend="pread") as checked, file.open("rb") as opened:
            header_size = int.from_bytes(opened.read(8), "little")
            header = json.loads(opened.read(header_size))
            entries = {name: header[name] for name in checked.offset_keys()}
            data_start = opened.tell()
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise UserError(f"Cannot read {file}: {error}") from None
    return {
        name: StoredTensor(file, entry["dtype"], tuple(entry["shape"]), data_start + entry["data_offsets"][0], name)
        for name, entry in entries.items()
    }


def _with_mxfp4_joined(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Replace each pair of MXFP4 blocks and scales with the bfloat16 tensor that it stands for."""
    joined = dict(tensors)
    for name in mxfp4.packed_names(tensors):
        blocks, scales = joined.pop(name + mxfp4.BLOCKS), joined.pop(name + mxfp4.SCALES)
        shape = mxfp4.unpacked_shape(name, blocks.shape, scales.shape, (blocks.dtype, scales.dtype))
        joined[name] = blocks._replace(dtype="BF16", shape=shape, source=name, packed=(blocks, scales))
    return joined


def _locate_part(whole: StoredTensor, part: TensorPart) -> StoredTensor:
    if part.expert is None or whole.dtype not in FLOAT_DTYPES:
        return whole
    offset = (part.expert * whole.shape[1] + part.start) * whole.shape[2] * FLOAT_DTYPES[whole.dtype].itemsize
    return whole._replace(shape=part.shape_in(whole.shape), start=whole.start + offset)


def stored_dtype(tensor: StoredTensor) -> np.dtype:
    if (dtype := FLOAT_DTYPES.get(tensor.dtype, OTHER_DTYPES.get(tensor.dtype))) is None:
        raise UserError(f"{tensor.source} in {tensor.file} has the unsupported dtype {tensor.dtype}.")
    return np.dtype(dtype)


def read_stored(tensor: StoredTensor, dtype: np.dtype, index: tuple[slice, ...] = ()) -> np.ndarray:
    """Read a tensor, or the slice `index` of it, into new memory."""
    if tensor.packed:
        read_blocks, read_scales = (partial(read_stored, part, stored_dtype(part)) for part in tensor.packed)
        return mxfp4.unpack(read_blocks, read_scales, tensor.shape, index)
    # Each slice gets a new mapping, so that the mapped pages do not add up to the whole model. A whole tensor is read
    # without a mapping, because another program may truncate the file, which would cause a bus error.
    try:
        if index:
            return np.array(np.memmap(tensor.file, dtype, "r", tensor.start, tensor.shape)[index])
        return np.fromfile(tensor.file, dtype, math.prod(tensor.shape), offset=tensor.start).reshape(tensor.shape)
    except ValueError:
        raise UserError(f"{tensor.file} was cut short while it was being read.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def is_companion(name: str) -> bool:
    """Whether `name` is the relative path of a companion file. Paths with other folders or with `..` are not."""
    return any(PurePosixPath("/model", name).match(f"/model/{pattern}") for pattern in COMPANIONS) and name[0] != "/"


def read_companions(folder: Path) -> dict[str, bytes]:
    paths = (path for pattern in COMPANIONS for path in folder.glob(pattern))
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    return files | converted_files(folder)


def write_companions(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def holds_weights(folder: Path) -> bool:
    """Whether `folder` has any of a whole model's weights. The pointers that Git LFS leaves in their place are none."""
    for file in (*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")):
        with file.open("rb") as opened:
            if opened.read(len(LFS_POINTER)) != LFS_POINTER and not file.name.startswith("adapter_"):
                return True
    return False


def weight_files(folder: Path) -> list[str]:
    """Return the names of the safetensors files that make up the model in `folder`."""
    if (folder / SINGLE_FILE).exists():  # transformers also prefers it to the index.
        return [SINGLE_FILE]
    return sorted(set(read_json(folder / INDEX).get("weight_map", {}).values())) if (folder / INDEX).exists() else []


def locate(model: str | Path, with_weights: bool = True, also: Sequence[str] = ()) -> Path:
    """Return the folder that `model` names. If it is a name on the hub, download it first, with the files in `also`."""
    if Path(model).exists():
        return Path(model)
    from bridge.hf.hub import download  # Slow to import, and a folder does not need it.

    folder = download(str(model), [*COMPANIONS, INDEX, *also, *(WEIGHT_FILES if with_weights else ())])
    # The index may give the shards any names.
    if with_weights and (missing := [file for file in weight_files(folder) if not (folder / file).exists()]):
        return download(str(model), missing)
    return folder


class ModelFolder:
    """A HuggingFace model, given by its folder or its hub name.

    With `with_weights` false, a model from the hub is downloaded without its weights. `multi_token` says whether the
    multi-token layer is among the trained tensors. With None, it is if the run that wrote the folder trained it.
    """

    def __init__(self, model: str | Path, with_weights: bool = True, multi_token: bool | None = False) -> None:
        self.path = locate(model, with_weights)
        if not (self.path / CONFIG).is_file():
            raise UserError(f"{self.path} is not a HuggingFace model folder: it has no {CONFIG}.")
        config = read_json(self.path / CONFIG)
        self.config = with_multi_token(config, bool(config.get(TRAINED)) if multi_token is None else multi_token)
        architecture = architecture_of(self.config)
        self.tied = architecture.tie_word_embeddings if architecture else bool(self.config.get("tie_word_embeddings"))
        self.adapter_factors: Mapping[str, np.ndarray] = {}
        """The matrices of a LoRA adapter that training continues on this model, under PEFT's names."""

    def with_multi_token(self) -> "ModelFolder":
        """Return the same folder, with its multi-token layer among the trained tensors."""
        return ModelFolder(self.path, multi_token=True)

    @cached_property
    def _headers(self) -> dict[str, StoredTensor]:
        """Every tensor in the folder, under the name that it has in its file."""
        files = weight_files(self.path)
        if not (files or (self.path / INDEX).exists()):
            raise UserError(f"{self.path} has neither {SINGLE_FILE} nor {INDEX}. Tandem reads only safetensors.")
        tensors = {name: tensor for file in files for name, tensor in read_header(self.path / file).items()}
        return _with_mxfp4_joined(tensors) if is_mxfp4(self.config) else tensors

    @cached_property
    def stored(self) -> dict[str, StoredTensor]:
        """The tensors by Tandem's names: fused experts are split, and those that are not trained are left out."""
        parts = parts_of({name: tensor.shape for name, tensor in self._headers.items()}, self.config)
        return {name: _locate_part(self._headers[part.source], part) for name, part in parts.items()}

    @property
    def untrained(self) -> dict[str, StoredTensor]:
        """The tensors that the trainer does not load, such as towers, multi-token layers and RoPE frequencies."""
        used = {tensor.source for name, tensor in self.stored.items() if not is_derived(name, tied=False)}
        return {name: tensor for name, tensor in self._headers.items() if name not in used}

    @property
    def shapes(self) -> dict[str, Shape]:
        """The shapes of the tensors that must be loaded. A tied head and RoPE frequencies are left out."""
        return {name: tensor.shape for name, tensor in self.stored.items() if not is_derived(name, self.tied)}

    def dtype(self, name: str) -> np.dtype:
        if self.stored[name].dtype not in FLOAT_DTYPES:
            raise UserError(f"{name} in {self.path} has the unsupported dtype {self.stored[name].dtype}.")
        return FLOAT_DTYPES[self.stored[name].dtype]

    def read(self, name: str, index: tuple[slice, ...] = ()) -> np.ndarray:
        """Read a tensor, or the slice `index` of it, in the dtype that it is stored in."""
        return read_stored(self.stored[name], self.dtype(name), index)

    def weight(self, name: str, index: tuple[slice, ...] = ()) -> np.ndarray:
        """Read a tensor like `read`, but dequantize FP8 to float32."""
        if self.dtype(name) != FP8 or not (block := fp8_block(self.config)):
            return self.read(name, index)
        spans = zip(self.stored[name].shape, (*index, slice(None), slice(None)), block, strict=False)
        rows, columns = (np.arange(size)[part] // side for size, part, side in spans)
        return self.read(name, index).astype(np.float32) * self.read(name + SCALES)[rows][:, columns]

    def checked_parameters(self) -> list[Parameter]:
        """Return the specs of the model's parameters, after checking that the folder holds exactly those tensors."""
        model = read_architecture(self.config)
        if model.multi_token and not any(is_multi_token(name, self.config) for name in self.stored):
            raise UserError(
                f"{self.path} has no tensors of a multi-token layer. Models that transformers saves lack them."
            )
        specs = model_parameters(model)
        expected = tensor_shapes(specs)
        block = fp8_block(self.config)
        for name, shape in self.shapes.items():
            if self.dtype(name) == FP8:
                if not block or len(shape) != 2:
                    raise UserError(f"{name} in {self.path} is in FP8, and the config gives no blocks for its scales.")
                expected[name + SCALES] = tuple(-(-size // side) for size, side in zip(shape, block, strict=True))
        check_tensors(str(self.path), self.shapes, expected)
        embedding = prefixed(EMBEDDING, model)
        if self.tied and HEAD in self.stored and not np.array_equal(self.read(HEAD), self.read(embedding), True):
            raise UserError(f"{self.path} sets tie_word_embeddings, but its {HEAD} differs from its {embedding}.")
        return specs

    def source_dtypes(self) -> dict[str, str]:
        """Return the dtype that each tensor gets in an export, so that the export looks like this folder.

        A stored copy of a tied head is included, and FP8 tensors become bfloat16.
        """
        names = (name for name in self.stored if not (is_derived(name, tied=False) or name.endswith(SCALES)))
        return {name: "bfloat16" if self.dtype(name) == FP8 else self.dtype(name).name for name in names}

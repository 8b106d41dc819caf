"""The options that commands share."""

from typing import Annotated, Any

from typer import Option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_SAMPLING = {"temperature": 0.7, "top_p": 0.9}  # Where the model states none.

_MODEL: dict[str, Any] = {"rich_help_panel": "Model"}
_SAMPLING: dict[str, Any] = {"rich_help_panel": "Sampling"}

Model = Annotated[str, Option(help="A hub name, a folder, or XingLing's .pth file.", **_MODEL)]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a hub model.", **_MODEL)]
TokenizerName = Annotated[str | None, Option(help="Default: the model's own.", **_MODEL)]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: a GPU if any.", **_MODEL)]
Dtype = Annotated[str | None, Option(help="bfloat16, float16 or float32. Default: as stored.", **_MODEL)]
Quantize = Annotated[str | None, Option(help="Store the weights as int8, int4 or fp8. Default: as stored.", **_MODEL)]
KvDtype = Annotated[str | None, Option(help="fp8 halves the KV cache.", **_MODEL)]
MaxBatch = Annotated[int | None, Option(help="Most requests at once. Default: 256, or 64 on the CPU.", **_MODEL)]
CacheTokens = Annotated[int | None, Option(help="Most tokens in the KV cache. Default: half of free memory.", **_MODEL)]
MaxContext = Annotated[int | None, Option(help="Most tokens of prompt and answer. Default: the model's.", **_MODEL)]
TensorParallel = Annotated[int, Option(min=1, help="Processes that share the model, each on its own GPU.", **_MODEL)]
System = Annotated[str | None, Option(help="A system message.")]

MaxTokens = Annotated[int, Option(help="Most tokens of an answer.", **_SAMPLING)]
Temperature = Annotated[float | None, Option(help="0 is greedy. Default: the model's, or 0.7.", **_SAMPLING)]
TopP = Annotated[float | None, Option(help="1 keeps all tokens. Default: the model's, or 0.9.", **_SAMPLING)]
TopK = Annotated[int | None, Option(help="0 keeps all tokens. Default: the model's, or 0.", **_SAMPLING)]
Penalty = Annotated[float | None, Option(help="1 is none. Default: the model's, or 1.", **_SAMPLING)]
Stop = Annotated[list[str] | None, Option(help="Text that ends an answer. Repeatable.", **_SAMPLING)]
Seed = Annotated[int | None, Option(help="Makes answers repeatable.", **_SAMPLING)]
IgnoreEos = Annotated[bool, Option("--ignore-eos", help="Go on past the end-of-text token.", **_SAMPLING)]

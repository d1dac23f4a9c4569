"""`tokenloom perplexity`."""

from typing import Annotated

from typer import Argument, Option

import tokenloom
from tokenloom.cli import encoding, options
from tokenloom.report.console import print_json


def perplexity(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="A corpus, token files, or what prepare reads.")],
    model: Annotated[str, Option(metavar="NAME", help="A causal language model: a hub name or a folder.")],
    length: Annotated[int | None, Option(help="The tokens in a window.", show_default="up to 1024")] = None,
    stride: Annotated[int | None, Option(help="How far apart windows start.", show_default="half the length")] = None,
    across_documents: Annotated[bool, Option("--across-documents", help="Read the input as one document.")] = False,
    batch_size: Annotated[int | None, Option(help="The windows in a batch.", show_default="by memory")] = None,
    device: Annotated[str | None, Option(help="Such as cpu or cuda:1.", show_default="a GPU if there is one")] = None,
    tokenizer: encoding.TokenizerOption = None,
    eos: encoding.EosOption = None,
    bos: encoding.BosOption = None,
    parse_special: encoding.ParseSpecialOption = False,
    record: encoding.RecordOption = "text",
    field: encoding.FieldOption = None,
    split: encoding.SplitOption = None,
    settings: encoding.SetOption = None,
    transform: encoding.TransformOption = None,
    on_error: encoding.OnErrorOption = "raise",
    eos_id: options.EosIdOption = None,
    dtype: options.DtypeOption = None,
    progress: Annotated[bool | None, Option(help="Show a progress bar.", show_default="in a terminal")] = None,
    json: options.JsonOption = False,
) -> None:
    """Measure a model's perplexity, with each token scored exactly once. The tokenizer is the model's by default."""
    reading = {
        "record": encoding.record_from(record, settings, field=field, split=split),
        "transform": encoding.transform_from(transform),
        "on_error": on_error,
        "parse_special": parse_special,
        "eos_id": eos_id,
        "dtype": dtype,
    }
    usual = {"record": tokenloom.Text(), "on_error": "raise", "parse_special": False}
    result = tokenloom.perplexity(
        encoding.as_paths(inputs),
        model,
        length,
        stride,
        across_documents=across_documents,
        batch_size=batch_size,
        device=device,
        tokenizer=tokenizer,
        progress=progress,
        **{name: value for name, value in reading.items() if value != usual.get(name)},
        **encoding.special_tokens(eos=eos, bos=bos),
    )
    if json:
        print_json(result)
        return
    for name, value in result.items():
        print(
            f"{name:<14}", "unknown" if value is None else f"{value:,.4f}" if isinstance(value, float) else f"{value:,}"
        )

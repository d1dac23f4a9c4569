"""What the tests of fine-tuning records share: made-up chats, stock templates and tokenizers for them."""

import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TRL = find_spec("trl")
STOCK = {
    path.stem: path.read_text() for path in (Path(_TRL.origin).parent.glob("chat_templates/*.jinja") if _TRL else ())
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPECIAL = r"<[|｜][^<>\s'{}]*[|｜]>|<(?:start|end)_of_\w+>|<\|\w+>|<\w+\|>|\[/?(?:INST|TOOL_\w+|SYSTEM_PROMPT)\]"
_WORDS = "user assistant system model the answer question is first second think \n\n What Paris weather"


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def call(arguments, content="", id="call00001"):
    function = {"name": "weather", "arguments": arguments}
    return assistant(content, tool_calls=[{"type": "function", "id": id, "function": function}])


def result(content, id="call00001"):
    return {"role": "tool", "content": content, "name": "weather", "tool_call_id": id}


def tools(description="Tells the sky."):
    parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
    function = {"name": "weather", "description": description, "parameters": parameters | {"required": ["city"]}}
    return [{"type": "function", "function": function}]


def build_tokenizer(*templates, pieces=False):
    """A small BPE with the templates' special tokens, which adds a start token by itself.

    With `pieces` it is like SentencePiece: it normalises, marks the start of a text, and its tokens swallow space.
    """
    spellings = sorted({*re.findall(_SPECIAL, "".join(templates)), "<|im_end|>", "<|endoftext|>"})
    special = ["<s>", "</s>", *(AddedToken(text, rstrip=pieces, normalized=False, special=True) for text in spellings)]
    built = Tokenizer(models.BPE())
    if pieces:
        built.normalizer = normalizers.NFKC()
        built.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        built.decoder, alphabet = decoders.Metaspace(prepend_scheme="never"), [*map(chr, range(10, 127)), "é", "世"]
    else:
        built.pre_tokenizer, built.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    built.train_from_iterator([_WORDS], trainer)
    built.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=built, bos_token="<s>", eos_token="</s>")


def runs(decode, ids, mask):
    """The text of each run of scored tokens."""
    groups = groupby(zip(ids, mask, strict=True), key=lambda pair: bool(pair[1]))
    return [decode([int(token) for token, _ in group]) for scored, group in groups if scored]


def scored(corpus, index=0):
    return runs(corpus.decode, corpus[index], corpus.loss_mask(index))

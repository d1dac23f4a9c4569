"""Texts on which two implementations of one tokenizer are likely to differ."""

from collections.abc import Sequence

from tokenloom.tokenizing.protocol import AddedToken

_TEXTS = (
    *("", " ", "  ", "\n", "a", " a", "a ", "\ta", "\na", "▁", "▁a ▁ b"),
    "It's\t's they'LL we'Re I'd 'tis ''s \u2019s O'Neil HTTPServer camelCase snake_case x\u017f'\u017f",
    "a  b   c\n\nd\n\n\ne \n f\r\n\r\ng\t\th \t\n    i\u00a0j\u2028k\u3000l\x0b\x0c\x1c\x85m   ",
    "1 22  333   4444\n55555\n\n6.02e23 1,000,000 x1y22 -7 0x1F",
    "x² ½ Ⅳ ٣٤٥ १२३ \uff11\uff12",
    'def f(x):\n\treturn {"a": [x ** 2]}  # ...!?\n\n//*/ <a href="/b">--></a>\n',
    "naïve e\u0301 \u212b \ufb01 İ ß Привет, мир! Ελληνικά مرحبا שלום",
    "你好世界。こんにちは カタカナ 한국어 \u1112\u1161\u11ab สวัสดี नमस्ते",
    "🙂 👩\u200d👩\u200d👧 🇳🇴 \ufeff\u200b\ufffd\ue000",
    "\x00\x01 a\x04b \x1b[0m\x7f\U0010ffff",
    "a" * 300 + " " * 70 + "=" * 130 + "\n" * 40 + "9" * 50,
)
_MAX_TOKENS_OF_A_KIND = 24


def probe_texts(added: Sequence[AddedToken]) -> list[str]:
    """Awkward texts, and each sort of added token in each sort of place."""
    kinds: dict[tuple[bool, ...], list[str]] = {}
    for token in added:
        kinds.setdefault((token.special, token.lstrip, token.rstrip), []).append(token.content)
    chosen = [text for texts in kinds.values() for text in texts[:: -(-len(texts) // _MAX_TOKENS_OF_A_KIND)]]
    return [*_TEXTS, *chosen, *(f"{text}a{text} b {text}{text}  \n{text}\n\n c1{text}2 {text} " for text in chosen)]

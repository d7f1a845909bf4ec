"""A checkpoint's tokenizer, with each token's exact bytes."""

import base64
import functools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

import tiktoken
import tokenizers

from ...checkpoints.folder import read_json, why_unreadable

TOKENIZER_FILES = ("tiktoken.model", "tokenizer.json")

# Byte-level vocabularies write a printable byte as itself, and number the others from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_TO_LATIN_1 = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class Tokenizer(ABC):
    adds_space = False  # before a text's first word

    def __init__(self, spellings: dict[int, bytes], added_tokens: dict[str, int], special: set[str]) -> None:
        self.added_tokens, self.special_tokens = added_tokens, {text: added_tokens[text] for text in special}
        self._spellings, self._special_ids = spellings, set(self.special_tokens.values())
        self.end_tokens: list[int] = []  # besides those that the configs list
        self.longest_token = max(map(len, spellings.values()))

    @abstractmethod
    def encode(self, text: str, *, add_special_tokens: bool = False, plain: bool = False) -> list[int]:
        """With `plain`, text that spells a special token stays text."""

    def encode_text(self, text: str) -> list[int]:
        """With no added token at all. One that is not special is found even in plain text, unless it is cut in two."""
        return [token for part in self._within_tags.split(text) for token in self.encode(part, plain=True)]

    @functools.cached_property
    def _within_tags(self) -> re.Pattern[str]:
        tags = self.added_tokens.keys() - self.special_tokens.keys()
        return re.compile("|".join(f"(?<={re.escape(tag[:1])})(?={re.escape(tag[1:])})" for tag in tags) or "(?!)")

    def spelling(self, token: int) -> bytes:
        """Empty for the spare rows that some models have past their vocabulary."""
        return self._spellings.get(token, b"")

    def decode(self, tokens: Iterable[int]) -> str:
        """A whole text, with its special tokens."""
        text = b"".join(map(self.spelling, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text

    def text_bytes(self, token: int) -> bytes:
        """What a token adds to a reply: nothing, if it is special."""
        return b"" if token in self._special_ids else self.spelling(token)


def load_tokenizer(folder: Path) -> Tokenizer:
    return KimiTokenizer(folder) if (folder / "tiktoken.model").exists() else JsonTokenizer(folder / "tokenizer.json")


class JsonTokenizer(Tokenizer):
    def __init__(self, path: Path) -> None:
        spec = read_json(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec)).compile()
        except ValueError as error:
            raise ValueError(f"{path} is not a tokenizer: {error}") from error
        self.adds_space = '"ByteLevel"' not in json.dumps(spec.get("decoder"))
        spell, added = _sentencepiece_bytes if self.adds_space else _byte_level_bytes, self._tokenizer.added_tokens
        spellings = {id: spell(piece) for piece, id in self._tokenizer.get_vocab(with_added_tokens=False).items()}
        spellings |= {id: token.content.encode() for id, token in added.items()}
        super().__init__(
            spellings,
            {token.content: id for id, token in added.items()},
            {token.content for token in added.values() if token.special},
        )

    def encode(self, text: str, *, add_special_tokens: bool = False, plain: bool = False) -> list[int]:
        encoding = self._tokenizer.encode(
            _whole(text),
            add_special_tokens=add_special_tokens,
            encode_special_tokens=plain,
            padding=None,
            truncation=None,
        )
        return encoding.ids


class KimiTokenizer(Tokenizer):
    """Kimi and Moonlight publish ranks alone. The rest is in their remote code, which is never run."""

    RESERVED = 256  # ids that follow the ranks
    LONGEST_TEXT, LONGEST_RUN = 400_000, 25_000  # characters; the publisher cuts its input there, to spare the regex

    def __init__(self, folder: Path) -> None:
        ranks = _read_ranks(folder / "tiktoken.model")
        named = read_json(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
        reserved = {id: {"content": f"<|reserved_token_{id}|>"} for id in range(len(ranks), len(ranks) + self.RESERVED)}
        added = reserved | {int(id): token for id, token in named.items()}  # the named ids have gaps
        ids = {token["content"]: id for id, token in added.items()}
        self._encoding = tiktoken.Encoding("kimi", pat_str=_kimi_pattern(), mergeable_ranks=ranks, special_tokens=ids)
        spellings = {rank: piece for piece, rank in ranks.items()} | {id: text.encode() for text, id in ids.items()}
        super().__init__(spellings, ids, {text for text, id in ids.items() if added[id].get("special", True)})
        self._ordinary = ids.keys() - self.special_tokens.keys()
        self.end_tokens = [ids[text] for text in ("[EOS]", "<|im_end|>") if text in ids]  # configs list only one

    def encode(self, text: str, *, add_special_tokens: bool = False, plain: bool = False) -> list[int]:
        allowed = self._ordinary if plain else "all"
        pieces = (
            self._encoding.encode(part, allowed_special=allowed, disallowed_special=()) for part in self._cut(text)
        )
        return [token for piece in pieces for token in piece]

    def encode_text(self, text: str) -> list[int]:
        return [token for part in self._cut(text) for token in self._encoding.encode_ordinary(part)]

    def _cut(self, text: str) -> Iterator[str]:
        for part in (text[at : at + self.LONGEST_TEXT] for at in range(0, len(text), self.LONGEST_TEXT)):
            long_runs = re.finditer(rf"(?<!\s)\s{{{self.LONGEST_RUN},}}|(?<!\S)\S{{{self.LONGEST_RUN},}}", part)
            cuts = [at for run in long_runs for at in range(*run.span(), self.LONGEST_RUN)[1:]]
            yield from (part[start:end] for start, end in zip([0, *cuts], [*cuts, len(part)], strict=True))


class ByteTokenizer(Tokenizer):
    """For random weights, where there is only a config."""

    def __init__(self) -> None:
        super().__init__({byte: bytes([byte]) for byte in range(256)}, {}, set())

    def encode(self, text: str, *, add_special_tokens: bool = False, plain: bool = False) -> list[int]:
        return list(_whole(text).encode())

    def spelling(self, token: int) -> bytes:
        return super().spelling(token) or f"[{token}]".encode()


def _whole(text: str) -> str:
    """Half of a surrogate pair becomes U+FFFD, as in tiktoken."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _kimi_pattern() -> str:
    lead, suffix = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    upper, lower = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = [f"{lead}{upper}*{lower}+{suffix}", f"{lead}{upper}+{lower}*{suffix}"]
    others = [r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
    return "|".join([r"[\p{Han}]+", *words, *others])


def _read_ranks(path: Path) -> dict[bytes, int]:
    try:
        lines = [line.split() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
        ranks = {base64.b64decode(piece, validate=True): int(rank) for piece, rank in lines}
    except ValueError as error:
        raise ValueError(f"{path} is {why_unreadable(path, 'not a list of base64 tokens and ranks')}") from error
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise ValueError(f"{path} is truncated or damaged: it lacks some ranks or bytes")
    return ranks


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return piece.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()  # an added token, which is spelt as itself


def _sentencepiece_bytes(piece: str) -> bytes:
    byte = re.fullmatch("<0x([0-9A-F]{2})>", piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()

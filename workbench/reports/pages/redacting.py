"""Takes addresses, RPC keys and home paths out of whatever others will read."""

import contextlib
import csv
import hashlib
import io
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

PRIVATE = HOST, PORT, KEY = "rpc_host", "rpc_port", "rpc_key"
DEFAULT_PORT = "9190"
# These tell nothing, and replacing each use of them would damage code and prose.
PLAIN_WORDS = (
    "local host device server tracker default test board phone android complete failed running "
    "cpu gpu arm x86 llvm cuda opencl metal vulkan rocm adreno mali hexagon"
)

_IMAGE = re.compile(r"(data:[\w/+.-]+;base64,[A-Za-z0-9+/=]+)")
_COLOUR = re.compile(r"(?:\x1b|\\x1b|\\033|\\u001b)\[[\d;]*[mK]")
_ADDRESSES = re.compile(
    r"(?:(?<=tracker at )|(?<=server at )|(?<=listen on )|(?<= lists ))\S+:\d+(?:, \S+:\d+)*"
    r"|(?<![\d.])(?:(?:\d{1,3}\.){3}\d{1,3}:\d+|(?:10\.\d{1,3}|192\.168|172\.(?:1[6-9]|2\d|3[01]))(?:\.\d{1,3}){2})"
    r"(?!\.?\d)"
)
_OTHER_KEYS = re.compile(r"(has no device .*?); it has (?:[^\s,<\"]+, )*[^\s,<\"]+")
ASSIGNED = re.compile(r"""\b(rpc_(?:host|port|key))["']?(?:: [\w |]+)?\s*[=:]\s*(?:["']([^"'\n]+)["']|(\d+))""")
# Where a word begins. An escape such as \n or %20, or a flag such as -I, may stand right before it.
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[a-z])|(?<=%\w\w)|(?<=\\x\w\w)|(?<=\\u\w{4})|(?<=\s-[A-Z]))"
_END = r"(?![A-Za-z0-9])"

# A path, as plain text, a URL, HTML, LaTeX, Markdown or Python's repr spells it.
_SLASH = r"(?:\\?/|%2[Ff]|&#x2[Ff];|&#47;|\\u002[Ff])"
_QUOTE = r"(?:'|&#39;|&#x27;)"
_ESCAPE = rf"(?<=\w)\\?{_QUOTE}(?=\w)|\\[_&%$#*\[\] ]|\\[xu](?=\w\w)"
_LETTER = rf"""(?:(?!{_SLASH}|{_QUOTE}|&quot;|&#34;|&[lg]t;)[^\s"<>\\]|{_ESCAPE})"""
# A folder's name may hold spaces, but one after a file's suffix or a sentence's end is past the path.
_FOLDER = rf"(?:{_LETTER}++(?<![:;.])(?<!\.\w\w)(?<!\.\w{{3}})(?<!\.\w{{4}}) +)*+{_LETTER}++(?<![:;,=(]){_SLASH}+"


def _home_paths() -> re.Pattern[str]:
    homes = {str(each) for each in (Path.home(), Path.home().resolve(), Path("/root")) if each.name}
    # A short home, such as /root, is too common a word to be looked for inside other paths.
    own = "|".join(
        (rf"{_START}(?<!\.)" if home.count("/") == 1 else "") + _SLASH.join(map(re.escape, home.split("/")))
        for home in sorted(homes, reverse=True)
    )
    mount = rf"(?:{_START}(?:/[\w.-]++){{1,4}}?)?"
    users = rf"{mount}{_SLASH}(?:home\d*|Users){_SLASH}+"
    tilde = rf"{_START}(?:\\?~|\\textasciitilde\{{\}})"
    return re.compile(
        r"(?P<web>https?://[\w.-]+/home/)"
        rf"|(?:file://)?(?:(?:{own}|{tilde}){_SLASH}+(?:{_FOLDER})*|{users}(?:{_FOLDER})+)"
        rf"|(?P<bare>(?:file://)?(?:(?:{own})(?![\w-])|{_START}{users}(?:[\w@-]|\\_|\.(?=\w))+))"
        r"""|[A-Z]:\\+Users\\+(?:[^\\\n"'<>]+\\+)*"""
    )


def alias(key: str) -> str:
    """Return a public name for an RPC key. Its hash tells a few devices apart, but is too short to reverse."""
    return f"device-{hashlib.sha256(key.encode()).hexdigest()[:3]}"


class Redactor:
    """Replaces the private values of some runs' parameters, and cuts any home path to its last part."""

    def __init__(self, parameters: Iterable[Mapping[str, Any]]) -> None:
        parameters, self._homes = list(parameters), _home_paths()
        found = {name: {str(each[name]) for each in parameters if each.get(name)} for name in PRIVATE}
        # A key is often a target's name, which is no secret.
        shown = [str(each.get(name)) for each in parameters for name in ("target", "dtype", "strategies", "runtimes")]
        plain = " ".join([PLAIN_WORDS, *shown])
        words = dict.fromkeys(found[HOST] - {"127.0.0.1", "localhost"}, "HOST")
        words |= {key: alias(key) for key in found[KEY] if not re.fullmatch(r"device-[0-9a-f]{3}", key)}
        self._words = []
        for word in sorted(words, key=len, reverse=True):
            # A table escapes its punctuation, a folder's name has underscores for it, and a title wraps after it.
            spelled = "".join(each if each.isalnum() else rf"\\?(?:{re.escape(each)}|_)\n?" for each in word)
            is_plain = re.search(_START + spelled + _END, plain) or len(word) < 3 or word.isdigit()
            before = r"rpc_(?:key|host)[\W_]{1,4}| on | key \W?" if is_plain else _START
            flags = re.IGNORECASE if word in found[HOST] else re.NOFLAG
            self._words.append((re.compile(rf"({before}){spelled}{_END}", flags), words[word]))
        ports = "|".join(map(re.escape, found[PORT] - {DEFAULT_PORT})) or "(?!)"
        self._port = re.compile(rf"{_START}(?<!\d\.)(?:{ports})(?![A-Za-z0-9]|\.\d)")

    def text(self, text: str, is_data: bool = False) -> str:
        """Redact text. With `is_data`, a number that equals the port is kept, unless the text mentions a port."""
        has_port = not is_data or bool(re.search(r"(?<![a-z])port\b", text))
        parts = _IMAGE.split(text)
        parts[::2] = [self._plain(part, has_port) for part in parts[::2]]
        return "".join(parts)

    def _plain(self, text: str, has_port: bool) -> str:
        text = self._homes.sub(lambda path: "~" if path["bare"] else path["web"] or "", _COLOUR.sub("", text))
        text = _OTHER_KEYS.sub(r"\1", _ADDRESSES.sub("HOST", text))
        for pattern, replacement in self._words:
            text = pattern.sub(rf"\g<1>{replacement}", text)
        text = re.sub(r"HOST(?::|', )\d+", "HOST", text)
        if has_port:  # a cell that sets the port must still be Python
            text = re.sub(r"(rpc_port ?= ?)PORT", rf"\g<1>{DEFAULT_PORT}", self._port.sub("PORT", text))
        return text

    def data(self, value: Any, name: str = "") -> Any:
        """Redact each string in parsed JSON, such as a notebook. There, no escape can hide a private word."""
        if isinstance(value, Mapping):
            kept = {key: self.data(each, key) for key, each in value.items() if key not in (HOST, PORT)}
            return {key if key.isidentifier() else self.text(key): each for key, each in kept.items()}
        if isinstance(value, list):
            return [self.data(each, name) for each in value]
        if not isinstance(value, str) or name in ("image/png", "image/jpeg", "image/gif", "application/pdf"):
            return value
        if name == KEY:
            return self.text(f"{KEY}={value}").partition("=")[2]
        return self.text(value, is_data="<table" in value or (name == "text/plain" and "\n" in value))

    def table(self, text: str, separator: str = ",") -> str:
        """Redact a CSV file cell by cell, so that no replacement can shift a column."""
        if self.text(text, is_data=True) == text:
            return text
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        header, *_ = rows = list(csv.reader(io.StringIO(text), delimiter=separator))
        writer = csv.writer(result := io.StringIO(), delimiter=separator, lineterminator="\n")
        for row in rows:
            ports = [PORT in row or header[at : at + 1] in ([PORT], ["port"]) for at in range(len(row))]
            writer.writerow(self.text(cell, not is_port) for cell, is_port in zip(row, ports, strict=True))
        return result.getvalue()

    def file(self, name: str, text: str) -> str:
        if name.endswith((".csv", ".tsv")):
            return self.table(text, "\t" if name.endswith(".tsv") else ",")
        if name.endswith(".json"):
            with contextlib.suppress(ValueError):  # a damaged file is still text
                return json.dumps(self.data(json.loads(text)))
        return self.text(text, is_data=True)

    def figure(self, figure: Any) -> None:
        """Redact a matplotlib figure's texts in place, before it is drawn."""
        from matplotlib.text import Text

        for axis in (each for axes in figure.axes for each in (axes.xaxis, axes.yaxis)):
            labels = [each.get_text() for each in axis.get_ticklabels()]
            if (redacted := [self.text(each, is_data=True) for each in labels]) != labels:
                axis.set_ticks(axis.get_ticklocs(), redacted)
        for each in figure.findobj(Text):
            each.set_text(self.text(each.get_text(), is_data=True))

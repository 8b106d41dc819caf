"""gpt-oss's format. An answer is a row of messages: `HEADER <|message|> BODY <|end|>`."""

import re

from warploom.engine.parsing.parser import ScanningParser
from warploom.engine.parsing.scanner import Sink, Step
from warploom.engine.parsing.tools import NAME

_RECIPIENT = re.compile(rf"\bto=(?:functions\.)?({NAME.pattern})")
_PARTS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")


class HarmonyParser(ScanningParser):
    """A message with a recipient is a call. Of the others, those in the channel `analysis` are reasoning."""
    def _parse(self) -> Step[None]:
        scan = self._scan
        sink: Sink | None = self._text if self._phase == "answer" else (yield from self._read_header())
        while sink and (yield from scan.until(["<|end|>"], sink, trims=False)):
            yield from scan.accept("<|end|>")
            sink = yield from self._read_header()

    def _read_header(self) -> Step[Sink | None]:
        """Where the body goes. None if the text ends first."""
        scan, pieces, mark, count = self._scan, list[str](), None, 0
        while mark != "<|message|>":
            if (mark := (yield from scan.until(_PARTS, pieces.append, trims=False))) is None:
                if pieces and not (count or self._is_cut):  # It has answered with no header.
                    self._text("".join(pieces))
                return None
            yield from scan.accept(mark)
            pieces.append(" ")
            count += 1
        recipient = _RECIPIENT.search(header := "".join(pieces))
        if recipient and self._tools:
            self._call(recipient[1])
            return self._arguments
        return self._reasoning if recipient or "analysis" in header.split() else self._text

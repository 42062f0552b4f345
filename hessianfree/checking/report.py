"""What a check found, and how that is put into words."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """The result of one check.

    Attributes
    ----------
    verdict : {"ok", "note", "wrong"}
        A note is something to know, and no fault.
    subject : str
        The method, or the part of its result, that was checked.
    detail : str
        What was compared; for a fault, where, and the value found against that expected.
    hint : str
        The likely mistake, if there is a pattern.
    """

    verdict: Literal["ok", "note", "wrong"]
    subject: str
    detail: str
    hint: str = ""

    def __str__(self) -> str:
        label = "WRONG" if self.verdict == "wrong" else self.verdict
        indent = " " * 9
        lines = textwrap.wrap(
            f"  {label:<7}{self.subject}: {self.detail}", 96, subsequent_indent=indent
        )
        if self.hint:
            lines += textwrap.wrap(f"{indent}Likely: {self.hint}", 96, subsequent_indent=indent)
        return "\n".join(lines)


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `check_derivatives`. It is true if nothing is wrong, and prints as text.

    Attributes
    ----------
    name : str
        Of the class that was checked.
    findings : list of Finding
    """

    name: str
    findings: Sequence[Finding]

    @property
    def problems(self) -> list[Finding]:
        """The findings that are faults."""
        return [finding for finding in self.findings if finding.verdict == "wrong"]

    def __bool__(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        count = len(self.problems)
        summary = f"{count or 'no'} problem{'' if count == 1 else 's'} found"
        return "\n".join([f"{self.name}: {summary}", *map(str, self.findings)])

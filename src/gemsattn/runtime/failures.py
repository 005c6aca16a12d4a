"""What to tell the user of an error that a compiler or a kernel has raised in another process."""

import re
from subprocess import CalledProcessError

# These have no types of their own. The last is Triton's report of a ptxas that was killed.
_CIRCUMSTANCES = ("out of memory", "busy or unavailable", "error code -9")
_PTXAS_FAULT = re.compile(r"^ptxas .*\b(?:fatal|error) *: .*", re.MULTILINE)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()[:300]


def _chain(error: BaseException) -> list[BaseException]:
    """Lists an error and its causes. Triton wraps a compiler's error once for each function on the way to it."""
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return [error, *(_chain(earlier) if earlier else [])]


def root_cause(error: BaseException) -> BaseException:
    """Returns the innermost cause but for a `CalledProcessError`, which lacks the output that its wrapper adds."""
    return next((link for link in reversed(_chain(error)) if not isinstance(link, CalledProcessError)), error)


def gist(error: BaseException) -> str:
    """Sums up an error in one line. Triton quotes the source before the fault, and PyTorch adds advice after it."""
    text = str(error) if hasattr(error, "src") else str(error).strip().partition("\n")[0]
    if fault := _PTXAS_FAULT.search(str(error)):
        text = fault[0]
    return f"{type(error).__name__}: {last_line(text)}"


def is_circumstantial(error: BaseException) -> bool:
    """Says whether an error comes from the state of the machine, and so says nothing about a kernel."""
    return any(
        isinstance(link, (OSError, MemoryError)) or any(words in str(link).lower() for words in _CIRCUMSTANCES)
        for link in _chain(error)
    )

"""The temporary folder, which the harness and torch both need."""

import os
import tempfile

from harness.errors import HarnessError


def require_temporary_folder() -> None:
    """Raises ``HarnessError`` unless a temporary file can be made."""
    try:
        tempfile.TemporaryFile().close()
    except OSError as error:
        raise HarnessError(
            f"there is no usable temporary folder ({error}). Set TMPDIR to a folder that exists, "
            "can be written and has room."
        ) from None


def memory_file(label: str) -> int:
    """A descriptor for a file that has no name, and takes memory only as it is written."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(label)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())

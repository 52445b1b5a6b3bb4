"""Translates the exceptions of codecs, archives and text decoding into messages that name the file."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Generator
from compression.zstd import ZstdError
from contextlib import contextmanager

from distsyn.errors import UserError

CORRUPTION_ERRORS = (
    EOFError,
    OSError,
    UnicodeError,
    ZstdError,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)
# zipfile reports encrypted members and unknown compression methods with these.
ARCHIVE_ERRORS = (*CORRUPTION_ERRORS, RuntimeError, ValueError)


class EncodingError(UserError):
    """A file is text, but not in the expected encoding."""


@contextmanager
def translate_read_errors(name: str, error_types: tuple[type[Exception], ...] = CORRUPTION_ERRORS) -> Generator[None]:
    """Re-raise `error_types` as a `UserError` that names the file `name`."""
    try:
        yield
    except UnicodeDecodeError as error:
        context = error.object[max(0, error.start - 30) : error.end + 10]
        raise EncodingError(
            f"{name} is not {error.encoding.upper()}, near {context!r}. Save it with the UTF-8 encoding."
        ) from None
    except error_types as error:
        raise UserError(
            f"Cannot read {name}: {error}. Check that the file is complete and that its content matches its suffix."
        ) from None

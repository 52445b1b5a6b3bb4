import io
import tarfile
import zipfile

import pytest


@pytest.fixture(scope="session")
def build_archive():
    """Return a function that builds the bytes of a "zip" or "tar" archive from a mapping of member names to bytes."""

    def build(kind, members):
        buffer = io.BytesIO()
        if kind == "zip":
            with zipfile.ZipFile(buffer, "w") as archive:
                for name, content in members.items():
                    archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
        else:
            with tarfile.open(fileobj=buffer, mode="w") as archive:
                for name, content in members.items():
                    member = tarfile.TarInfo(name)
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
        return buffer.getvalue()

    return build

import pytest
from fsspec.implementations.local import LocalFileSystem

from stream.common.file_system import write_file_atomically


def test_atomic_write_creates_parent_directories_and_replaces_file(tmp_path):
    path = tmp_path / "directory" / "file"
    for content in (b"first", b"second"):
        write_file_atomically(LocalFileSystem(), str(path), content)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"second"


def test_failed_atomic_write_keeps_old_content_and_removes_temporary_file(tmp_path):
    class RenameFailingFileSystem(LocalFileSystem):
        def mv(self, source, target):
            raise PermissionError(target)

    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(PermissionError):
        write_file_atomically(RenameFailingFileSystem(), str(path), b"new")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"

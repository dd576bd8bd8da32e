import pytest

from cm6.data.gate import open_verified


@pytest.fixture
def prepare(cm6, tmp_path):
    def prepare(source, *flags, status=0, out="out"):
        answer = cm6("prepare", "tokens", source, "--out", tmp_path / out, "--block-size", 8, *flags, status=status)
        assert (list(tmp_path.glob(".*")), (tmp_path / out).exists()) == ([], status == 0)
        return answer if status else open_verified(tmp_path / out)

    return prepare

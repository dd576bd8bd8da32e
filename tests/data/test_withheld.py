"""Lists of state ids, as people save them."""

import pytest

from cm6.data.withheld import read_ids
from cm6.errors import UserError


@pytest.mark.parametrize(
    "text",
    [
        "3\n17\n1200\n",
        "1200\n3\n17\n3",
        "\ufeff3\r\n17\r\n1200\r\n\r\n",
        "3\r17\r1200\r",
        "# my games\n 3 \n\n17\t\n1200.0\n",
        '"3",,\n"17",,\n"1200",,\n,,\n',
        "state\n3\n17\n1200\n",
        "step,lane,state,showing,loss\n1,0,3,0,0.5\n2,1,17,0,\n,,1200,0,\n",
        "\ufeffsep=;\r\nstep;lane;State;loss\r\n1;0;3;0,5\r\n2;1;17;1,5\r\n3;0;1200;2\r\n;;;\r\n",
        '"step"\t"state"\n1\t3\n1\t17\n1\t1200\n',
        ",step,state\n0,1,3\n1,1,17\n2,1,1200\n",
    ],
)
def test_each_form_gives_the_same_ids(tmp_path, text):
    (tmp_path / "ids").write_bytes(text.encode())
    assert read_ids(tmp_path / "ids").tolist() == [3, 17, 1200]


@pytest.mark.parametrize(
    "line", ["1,200", '"1,200"', "1.200", "1.2E+06", "-3", "3 4", "3.5", "id", "#N/A", "#REF!", "9" * 30, "٣"]
)
def test_what_may_mean_another_id_is_refused_with_its_line(tmp_path, line):
    (tmp_path / "ids").write_text(f"3\n{line}\n")
    with pytest.raises(UserError, match=r"line 2: .* is not a sample id"):
        read_ids(tmp_path / "ids")


def test_utf_16_is_named(tmp_path):
    (tmp_path / "ids").write_text("3\n17\n", encoding="utf-16")
    with pytest.raises(UserError, match="not UTF-8"):
        read_ids(tmp_path / "ids")

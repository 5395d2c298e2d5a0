"""Files as people save them give the clean file's result, or name the remedy."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from jaxhmm.cli.options import ReadOptions
from jaxhmm.cli.tables import read_table

CLEAN = "day,level\n1,1.5\n2,\n3,-2.25\n"
LEVEL = {"column": ["level"]}


@pytest.fixture
def read(tmp_path):
    def read(content, labels=False, **options):
        path = tmp_path / "data.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, ReadOptions(**options), labels)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("level", " LEVEL").replace("-", "−").replace("2,", "2,NA"),
        "\n\n" + CLEAN.replace("\n", "\n\n") + ",\n",
        'day,level,\n"1","1.5",\n,,\n2,"",\n3, -2.25,\n',
        ",level\n0,1.5\n1,\n2,-2.25\n",
        '"","note","level"\n"1","two\nlines",1.5\n"2","a, b",NA\n"3","",-2.25\n',
        'level\n1.5\n""\n-2.25\n\n',
    ],
)
def test_forms_that_read_as_they_are(read, content):
    assert_array_equal(read(content, **LEVEL).y.values, [1.5, np.nan, -2.25])


@pytest.mark.parametrize(
    ("content", "options", "message", "remedy"),
    [
        (CLEAN, {}, "--column: 'day', 'level'", LEVEL),
        (CLEAN.replace(",", ";").replace(".", ","), LEVEL, "--decimal ,", {"decimal": ","}),
        ("level\n1,5\nNA\n-2,25\n", {}, "line 2 .*--decimal ,", {"decimal": ","}),
        ("day;level\n1;1.500\n2;\n3;-2.250", LEVEL, "line 2 .*--decimal .", {"decimal": "."}),
        ("Levels\n\n" + CLEAN, LEVEL, "--skip-rows 2", {"skip_rows": 2}),
        ("Levels,\n" + CLEAN, LEVEL, "--skip-rows 1", {"skip_rows": 1}),
        ("Levels\nlevel\n1.5\nNA\n-2.25", {}, "--skip-rows 1", {"skip_rows": 1}),
        ("1.5\nNA\n-2.25\n", {}, "--no-header", {"header": False}),
        ("level\n1.5\n\n-2.25\n", {}, "line 3 .*--blank-rows", {"blank_rows": "missing"}),
        ("level\n1.5\n\nNA\n-2.25\n", {}, "line 3 .*--blank-rows", {"blank_rows": "skip"}),
        (CLEAN.replace("2,", "2,?"), LEVEL, r"line 3 .*--missing '\?'", {"missing": ["?"]}),
        ("day  level\n1  1.5\n2  NA\n3  -2.25", LEVEL, "--delimiter", {"delimiter": " "}),
        (CLEAN.encode("utf-16"), LEVEL, "--encoding", {"encoding": "utf-16"}),
        ("a,b;level\n1,0;1.5\n2,0;\n3,0;-2.25", LEVEL, "--delimiter", {"delimiter": ";"}),
    ],
)
def test_refusals_name_an_option_that_mends_them(read, content, options, message, remedy):
    with pytest.raises(ValueError, match=message):
        read(content, **options)
    assert_array_equal(read(content, **options | remedy).y.values, [1.5, np.nan, -2.25])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN + "Total,7\n", LEVEL, "line 5 is a summary"),
        (CLEAN + "4\n", LEVEL, "line 5 has 1 cells"),
        (CLEAN + '4,"5\n', LEVEL, "quotes"),
        (CLEAN, {"column": ["height"]}, "no column 'height'"),
        ("level,level\n1,2\n", LEVEL, "more than one column"),
        ("level\n", {}, "no rows"),
        ('note,level\n"a\nb",1\nc,1_0\n', LEVEL, "line 4 has '1_0'"),
        (CLEAN * 2, LEVEL, "line 5 .*repeats the header"),
        ('day,level\n1,"1,234"\n', LEVEL, "thousands"),
        (b"PK\x03\x04\x86\xff", {}, "workbook"),
        ("level\n1\ninf\n", {}, "line 3 has 'inf'"),
        ("level\n1\n2-3\n", {}, "line 3 has '2-3'"),
        (CLEAN, {"input": ["level"]}, "line 3 .*covariate cannot be missing"),
        (CLEAN, LEVEL | {"input": ["level"]}, "chosen twice"),
        ("sky\ndry\nNA\ndry\n", {"labels": True}, "line 3 .*--missing 'NA'"),
        ("dry\nwet\ndry\nwet\n", {"labels": True}, "--no-header"),
        ("Weather\nsky\ndry\nwet\ndry\n", {"labels": True}, "--skip-rows 1"),
    ],
)
def test_other_refusals(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


def test_an_unnamed_index_is_not_data(read):
    assert read(",level\n0,1.5\n1,2.5\n").y.values.tolist() == [1.5, 2.5]


def test_interleaved_sequences_and_numeric_labels(read):
    table = read("id,dose\nb,10\na,2\nb,\na,10\nb,2\n", labels=True, sequence="id")
    assert table.labels.names == ("2", "10")
    assert_array_equal(table.y[0], [1, np.nan, 0])
    assert_array_equal(table.y[1], [0, 1])


def test_arrays(tmp_path):
    path = tmp_path / "data.npy"
    np.save(path, [[7, 1.5], [9, 2.5], [7, 3.5]])
    assert read_table(path, ReadOptions(sequence="1")).y[0].tolist() == [1.5, 3.5]
    assert read_table(path, ReadOptions(column=["1"]), labels=True).labels.names == ("7", "9")
    np.save(path, np.array([{}]))
    with pytest.raises(ValueError, match=r"data\.npy"):
        read_table(path, ReadOptions())


@pytest.mark.filterwarnings("ignore:Reading `.npy`")  # NumPy takes some damage for an old header.
@given(seed=st.integers(0, 10**9))
def test_a_spoilt_file_is_read_or_refused_by_name(seed, tmp_path):
    rng, array = np.random.default_rng(seed), io.BytesIO()
    np.save(array, np.ones((3, 2)))
    junk = [bytes([byte]) for byte in b'\0\n\r\t ,;"|.-e(9x\xff'] + [b"", b"\n\n", b"NA", b'""']
    options = [
        {},
        LEVEL,
        {"sequence": "day"},
        {"input": ["day"]},
        {"header": False, "input": ["1"]},
    ]
    for name, clean in 20 * [("data.csv", CLEAN.encode()), ("data.npy", array.getvalue())]:
        content = bytearray(clean)
        for place in rng.integers(min(len(clean), 70), size=rng.integers(1, 5)):
            content[place : place + rng.integers(3)] = junk[rng.integers(len(junk))]
        (tmp_path / name).write_bytes(content)
        chosen = ReadOptions(**options[rng.integers(len(options))])
        try:
            table = read_table(tmp_path / name, chosen, bool(rng.integers(2)))
        except ValueError as error:
            assert name in str(error) and "index out of" not in str(error)
        else:
            assert len(table.per_row(table.y)) > 0

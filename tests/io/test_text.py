import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from ocnn.io import read_fields, read_points, write_labels, write_points
from ocnn.io._formats.text import rows as text_rows
from ocnn.octree import Points
from tests.io.samples import FILES, vertices

POINTS = [[289814.15, 4320978.61, 170.76], [1.5, -2.25, 3], [4, 5, 6.125]]
ROWS = "289814.15,4320978.61,170.76\n1.5,-2.25,3\n4,5,6.125\n"
CLEAN = f"x,y,z\n{ROWS}"
SPACED = ROWS.replace(",", " ")
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def each_line(template, text=CLEAN):
    return "".join(template.format(line) + "\n" for line in text.splitlines())


VARIANTS = {
    "no header": ROWS,
    "no final newline": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", " | "),
    "aligned": each_line("  {} ", CLEAN.replace(",", " \t  ")),
    "spaces after commas": CLEAN.replace(",", ", "),
    "decimal commas": EUROPEAN,
    "decimal commas between spaces": SPACED.replace(".", ","),
    "quoted decimal commas": each_line('"{}"', EUROPEAN.replace(";", '","')),
    "grouped digits": EUROPEAN.replace("289814", "289.814").replace("4320978", "4\xa0320\xa0978"),
    "minus sign and exponent": CLEAN.replace("-2.25", "\N{MINUS SIGN}0.225D+01"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "big-endian UTF-16": f"\N{BYTE ORDER MARK}{CLEAN}".encode("utf-16-be"),
    "code page": f"Relevé d'été\n{CLEAN}".encode("cp1252"),
    "another code page": f"点群データ\n{CLEAN}".encode("shift_jis"),
    "code page after a BOM": CLEAN.encode("utf-8-sig") + "# été\n".encode("cp1252"),
    "UTF-32": CLEAN.encode("utf-32"),
    "blank rows": each_line("\n{}\n,,\n"),
    "trailing separators": each_line("{},,"),
    "empty first column": each_line(",{}"),
    "titles": f"sep=,\nSurvey 2024 03 21,,\n\n{CLEAN}",
    "title of three words": f"My first scan\n{SPACED}",
    "count": f"3\n{SPACED}",
    "counts of several scans": "1\n" + SPACED.replace("\n", "\n2\n", 1),
    "comments": each_line("# a note\n{}"),
    "CloudCompare header": f"//X Y Z\n{SPACED}",
    "units": f"X (m) Y (m) Z [m]\n{SPACED}",
    "row of units": f"Easting,Northing,Elevation\nm,m,m\n{ROWS}",
    "repeated header": CLEAN.replace("4,5,", "x,y,z\n4,5,"),
    "other order": "Z,X,Y\n170.76,289814.15,4320978.61\n3,1.5,-2.25\n6.125,4,5\n",
    "named points": each_line("P1 {}", SPACED),
    "quoted text": "note,x,y,z\n" + each_line('"a, ""b""\n1,2,3,4",{}', ROWS),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_table_reads_as_people_save_it_and_takes_labels(file, tmp_path, variant):
    path = file("a.txt", VARIANTS[variant])
    assert read_points(path).points.tolist() == POINTS
    cloud = read_points(write_labels(path, tmp_path / "b.txt", [7, 8, 9]), labels="label")
    assert cloud.points.tolist() == POINTS and cloud.labels.tolist() == [[7], [8], [9]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN + "7,8\n", r"line 5, '7,8', has 2 value\(s\) where 3"),
        ("7,8\n" + ROWS, "line 1, '7,8'"),
        (CLEAN + "7,8,9,10\n", "line 5.* has 4"),
        ("n/a,8,9\n" + ROWS, "line 1 has 'n/a' in column 1"),
        (CLEAN + "#REF!,8,9\n", "line 5 has '#REF!'"),
        (CLEAN + "7,,9\n", "line 5 has '' in column 2"),
        (EUROPEAN + "1.234;8;9\n", "line 5 has '1.234' in column 1"),
        ("x,y,z\n1,5,2,5,3,5\n", "names 3 columns, but the rows have 6"),
        ("x,y,z,X\n1,2,3,4\n", "two columns 'x'"),
        ("lat,lon,h\n1,2,3\n", "no field 'x'.*lat, lon, h.*columns="),
        ("0,1,2\n" + ROWS, "a point or the numbers of the columns"),
        ("id,x,y,z\na,1,2,3\nTotal,1,2,3\n", "line 3.*summary"),
        ("7 8 9\n" + ROWS, "line 1, '7 8 9', may be a point"),
        ("7m 8m 9m\n" + SPACED, "line 1.*may be a point"),
        ("x,y,z\n7;8;9\n" + ROWS, "line 2.*may be a point"),
        ("x,y,z\n#REF!,#REF!,#REF!\n" + ROWS, "line 2.*may be a point"),
        ("pole,1,2,3\n#tree,4,5,6\n", "'#tree,4,5,6' may be a point or a comment"),
        ("950\t1,200\t7\n1,234\t2,500\t8\n", "'1,234'.*group the thousands"),
        ("950;1.200;7\n1.234;2.500;8\n", "'1.234'.*group the thousands"),
        ("1.5m,2.5,3.5,7\n", "'1.5m', which may be x or a name.*columns="),
        ("[1.5, 2.5, 3.5, 7, 8]\n", "may be x or a name"),
        ("4\n" + SPACED, "promises 4 points, not 3"),
        ("a,b,c\n", "no rows of three or more numbers"),
        (CLEAN + '"7,8,9\n', "line 5 opens a quote"),
        (CLEAN.encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        (CLEAN.encode("utf-16-be"), "UTF-16 without a byte-order mark"),
        ("1 " * 40_000, "line 1 is over"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_an_unclear_table_is_refused(file, content, cause):
    with pytest.raises(ValueError, match=rf"a\.csv: .*{cause}"):
        read_points(file("a.csv", content))


@pytest.mark.parametrize(
    ("name", "row", "fields"),
    [
        ("a.xyz", "0 128 255", "red green blue"),
        ("a.xyz", "0 0.6 -0.8", "nx ny nz"),
        ("a.txt", "0 0.6 -0.8 12", "nx ny nz column_7"),
        ("a.xyz", "0.1 0.2 0.3", "column_4 column_5 column_6"),
        ("a.xyzrgb", "0.1 0.2 0.3", "red green blue"),
        ("a.pts", "-1035 97 59 38", "intensity red green blue"),
    ],
)
def test_columns_without_a_header(file, name, row, fields):
    assert list(read_fields(file(name, f"1.5 2 3 {row}\n"))) == ["x", "y", "z", *fields.split()]


def test_text_in_a_late_batch_matters_only_if_its_column_is_asked_for(file, monkeypatch):
    monkeypatch.setattr(text_rows, "_BATCH_LINES", 2)
    path = file("a.csv", "x,y,z,id,t\n1,2,3,007,1\n1,2,3,8,2\n1,2,3,9b,\n")
    assert read_fields(path)["id"].tolist() == ["007", "8", "9b"]
    assert_array_equal(read_points(path, features="t").features, [[1], [2], [np.nan]])
    with pytest.raises(ValueError, match=r"'id' must hold numbers.*'9b' in line 4"):
        read_points(path, labels="id")


def test_a_labelled_copy_keeps_every_other_cell_as_written(file, tmp_path):
    table = 'Relevé\r\nnom;X;Y;Z;Label\r\n"=a;b";1,50;2;3;{}\r\n\r\n007;4;5;6,0;{}\r\n'
    source = file("a.csv", table.format("old", "").encode("cp1252"))
    copy = write_labels(source, tmp_path / "b.csv", [1, 2])
    assert copy.read_bytes() == table.format(1, 2).encode("cp1252")


@pytest.mark.parametrize("name", ["ascii.ply", "ascii.pcd", "mesh.off", "mesh.obj", "ascii.stl"])
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.upper().encode("utf-8-sig"),
        lambda text: text.replace("\n", " \r\n\r\n").replace(" ", " \t").encode("utf-16"),
        lambda text: text.replace(".", ",").replace("# ,", "#").rstrip().encode(),
    ],
    ids=["upper case and BOM", "blanks and UTF-16", "decimal commas"],
)
def test_the_other_text_formats_survive_an_editor(file, name, change):
    path = file(name, change(FILES[name].decode()))
    assert_array_equal(read_points(path).points, vertices(name))


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    rows=st.lists(st.tuples(*[st.floats(-1e7, 1e7)] * 3), min_size=1, max_size=6),
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", " ,", "|,"]),
    digits=st.sampled_from(["", ".0f", ".3f", ".6e"]),
    header=st.booleans(),
    newline=st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_any_numbers_in_any_dialect(tmp_path_factory, rows, marks, digits, header, newline):
    cells = [[format(value, digits) for value in row] for row in rows]
    lines = [marks[0].join(row).replace(".", marks[1]) for row in [list("XYZ")] * header + cells]
    path = tmp_path_factory.mktemp("dialect") / "a.txt"
    path.write_text(newline.join(lines), newline="")
    assert_array_equal(read_points(path).points, np.array(cells, dtype=float))


@pytest.mark.parametrize("header", ["id a b c", "Pt Rechts Hoch Hoehe", "Pt,Rechts,Hoch,Hoehe"])
def test_under_an_unknown_header_an_id_is_not_taken_for_x(file, header):
    rows = "".join(f"{1000 + 10 * i} {i}.25 {i}.5 100.1\n" for i in range(12))
    path = file("a.txt", f"{header}\n{rows.replace(' ', ',') if ',' in header else rows}")
    with pytest.raises(ValueError, match=r"columns=.*data\.columns"):
        read_points(path)


def test_the_header_of_a_surveyor_names_the_coordinates(file):
    assert read_points(file("a.txt", "id N E H\n7 2.5 1.5 3\n")).points.tolist() == [[1.5, 2.5, 3]]


@pytest.mark.parametrize("row", range(3))
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("separator", ", ")
def test_a_point_whose_name_starts_like_a_comment_is_read(file, row, separator):
    names = ["#2" if i == row else "P" for i in range(3)]
    lines = map("{},{}\n".format, names, ROWS.splitlines())
    path = file("a.txt", ("name,x,y,z\n" + "".join(lines)).replace(",", separator))
    assert read_points(path).points.tolist() == POINTS


@pytest.mark.parametrize("sign", ["#", "// ", "%"])
@pytest.mark.filterwarnings("error")
def test_a_row_that_is_commented_out_is_skipped(file, tmp_path, sign):
    named = "".join(f"P{i},{row}\n" for i, row in enumerate(ROWS.splitlines()))
    for table, start in ((CLEAN, "1.5,"), (named, "P1"), (named.replace(",", " "), "P1")):
        path = file("a.txt", table.replace(start, sign + start))
        assert read_points(path).points.tolist() == POINTS[::2]
        assert read_fields(write_labels(path, tmp_path / "b.txt", [7, 8]))["z"].size == 2


@pytest.mark.parametrize(
    "title", ["2024-03-21 10:15:00", "21.03.2024", "Survey 2024 03 21", "v1.2.3", "Block 1"]
)
@pytest.mark.parametrize("table", ["{}\n" + SPACED, "{}\n" + ROWS, "x,y,z\n{}\n" + ROWS])
@pytest.mark.filterwarnings("error")
def test_a_title_is_skipped(file, table, title):
    assert read_points(file("a.txt", table.format(title))).points.tolist() == POINTS


@pytest.mark.parametrize("suffix", [".xyzn", ".xyzrgb"])
def test_a_file_is_not_written_without_what_its_suffix_promises(file, tmp_path, suffix):
    source, path = file("a.csv", CLEAN), tmp_path / f"b{suffix}"
    with pytest.raises(ValueError, match=r"promises (nx|red).*Write \.xyz\."):
        write_points(path, read_points(source))
    with pytest.raises(ValueError, match="promises"):
        write_labels(source, path, [1, 2, 3])
    assert not path.exists()


@pytest.mark.parametrize("row", ["NA,NA,NA,7", ",,,7", "1,2,x3,7"])
def test_a_faulty_first_row_is_not_taken_for_a_title(file, row):
    with pytest.raises(ValueError, match="line 2"):
        read_points(file("a.csv", f"x,y,z,i\n{row}\n1,2,3,8\n4,5,6,9\n"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
def test_cells_of_text_are_decoded_and_unquoted(file, encoding):
    table = 'x,y,z,name\n1,2,3,été\n4,5,6,"a, ""b"""\n7,8,9,"#3"\n'
    assert read_fields(file("a.csv", table.encode(encoding)))["name"].tolist() == [
        "été",
        'a, "b"',
        "#3",
    ]


def test_a_short_table_in_a_code_page_is_not_taken_for_utf_16(file):
    path = file("a.txt", "6, -2, -8\r\n# m²\n".encode("cp1252"))
    assert read_points(path).points.tolist() == [[6, -2, -8]]


def test_a_name_that_joins_quoted_names_is_quoted(file, tmp_path):
    copy = write_labels(file("a.csv", '"X","Y","Z"\n1.5,2,3\n'), tmp_path / "b.csv", [6])
    assert copy.read_text() == '"X","Y","Z","label"\n1.5,2,3,6\n'


def test_a_copy_has_the_separator_that_its_suffix_promises(file, tmp_path):
    copy = write_labels(file("a.csv", "x,y,z\n1.5,2,3\n"), tmp_path / "b.tsv", [6])
    assert np.loadtxt(copy, delimiter="\t", skiprows=1).tolist() == [1.5, 2, 3, 6]


def test_float32_map_coordinates_do_not_move_when_printed(tmp_path):
    xyz = torch.tensor([[512700.0625, 5403547.5, 295.25]])
    write_points(tmp_path / "a.xyz", Points(xyz))
    assert np.loadtxt(tmp_path / "a.xyz").tolist() == xyz[0].tolist()

"""CSV dialects and number formats: each is read correctly, or rejected with the cause."""

import pytest
from matplotlib.figure import Figure

import jaxpg
from tests.helpers.handwritten_runs import make_runs

STANDARD_CSV = "seed,steps,return\n1,0,1.5\n1,1000,2.5\n1,3000,9\n2,0,0.5\n2,2000,4.5\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "curves.csv"


@pytest.mark.parametrize(
    "text",
    [
        STANDARD_CSV,
        "\ufeff" + STANDARD_CSV.replace("\n", "\r\n"),
        STANDARD_CSV.replace(",", ";").replace("seed;steps", " Seed ;STEPS") + ";;\n\n",
        STANDARD_CSV.replace(",", "\t").replace("3000", "3.00E+03"),
        STANDARD_CSV.replace("\n", ",\n") + "2,1500,,\n",
    ],
)
def test_every_dialect_gives_the_same_curve_on_the_union_of_the_seeds_points(path, text):
    path.write_bytes(text.encode())
    ax = jaxpg.plot({"jaxpg": make_runs([[0, 1]]), "external": str(path)}, Figure().subplots())
    assert ax.lines[1].get_xydata().tolist() == [[0, 1], [1000, 1.5], [2000, 3.5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STANDARD_CSV.replace(",", ";").replace(".", ","), "row 2: return is '1,5'.*decimal"),
        (STANDARD_CSV.replace("1000", "1.000"), "row 3: steps is '1.000'"),
        (STANDARD_CSV.replace("1000", '"1,000"'), "row 3: steps is '1,000'"),
        (STANDARD_CSV.replace("4.5", "#DIV/0!"), "row 6: return is '#DIV/0!'"),
        (STANDARD_CSV.replace("\n2,0", "\n,0"), "row 5: seed is empty"),
        (STANDARD_CSV.replace("\n2,0", "\n1,0"), "row 5: this seed has this steps twice"),
        (STANDARD_CSV.replace("steps", "global_step"), "no column 'steps'.*read_curves"),
        (STANDARD_CSV.replace("seed", "return"), "two columns named 'return'"),
        ("", "is not a table"),
    ],
)
def test_ambiguous_file_is_rejected_with_the_cause(path, text, message):
    path.write_text(text)
    with pytest.raises(ValueError, match=message):
        jaxpg.table(path)


def test_nan_text_is_a_failed_evaluation(path):
    path.write_text(STANDARD_CSV.replace("4.5", "NaN"))
    assert jaxpg.table(path).frame["not finite"].tolist() == [1]


def test_read_curves_renames_columns_and_parses_decimal_commas(path):
    path.write_text("run;global_step;reward\nx;0;1,5\nx;10;2,5\n")
    renames = {"run": "seed", "global_step": "steps", "reward": "return"}
    curves = jaxpg.read_curves(path, renames, decimal=",")
    assert jaxpg.table(curves).frame[["steps", "area"]].to_numpy().tolist() == [[10, 2]]


@pytest.mark.parametrize(
    "preamble", ["", "# logged: seed, steps, return\n\n", "Return vs steps,\nsteps,100\n", "# "]
)
def test_lines_above_the_header_are_skipped_but_counted_in_row_numbers(path, preamble):
    path.write_text(f"{preamble}steps,return\n0,1\n10,11\n")
    assert jaxpg.table(path).frame["final return"].tolist() == [11]
    path.write_text(f"{preamble}steps,return\n0,1\n10,x\n")
    row_number = 3 + preamble.count("\n")
    with pytest.raises(ValueError, match=f"row {row_number}: return is 'x'"):
        jaxpg.table(path)

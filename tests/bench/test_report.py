"""Tables, summaries and plots, from made-up figures."""

import pytest
from rich.console import Console

from trinorm.bench.plot import plot
from trinorm.bench.report import Cell, Report, Row
from trinorm.bench.suites import gpumode, load_suite
from trinorm.bench.table import render


def printed(suite, rows):
    console = Console(width=200, color_system=None)
    with console.capture() as capture:
        console.print(render(Report(suite, "a card", {"torch": "2"}, rows), load_suite(suite)))
    return [" ".join(line.split()) for line in capture.get().splitlines()]


def race(point=None):
    cells = [
        Cell("trinorm", errors={"x": 1e-3, "w": 3e-3}, gpu_us=200, wall_us=250, peak_bytes=3000),
        Cell("eager", errors={"x": 4e-3, "w": 2e-3}, gpu_us=500, wall_us=1000, peak_bytes=9500),
        Cell("torch.compile", "wrong", "error above [0.01]", errors={"x": None}),
        Cell("cuEquivariance", "missing", "No module named 'cuequivariance_torch'"),
    ]
    return Row("[bold]", cells, limit_us=150, moved_bytes=10**6, point=point, pair_tensor=1000)


def test_the_table_compares_each_contender_with_trinorm_and_with_the_limit():
    lines = printed("training", [race()])
    assert "[bold] trinorm 200 250 75% 3.00 3.00e-03" in lines
    assert "eager 500 2.50× 1000 4.00× 30% 9.50 4.00e-03" in lines
    assert "torch.compile (wrong) nan" in lines
    assert "torch.compile wrong: error above [0.01]" in lines
    assert "cuEquivariance missing: No module named 'cuequivariance_torch'" in lines
    assert "trinorm's error is at most 1.50× eager's (w at [bold])." in lines


def test_a_length_is_compared_with_the_next_multiple_of_128():
    times = {256: 900, 257: 50, 383: 120, 384: 100, 500: 210, 512: 200, 600: 5000}
    rows = [Row(str(n), [Cell("trinorm", gpu_us=time)], point=("outgoing", n)) for n, time in times.items()]
    assert "outgoing: the worst length is 383, which takes 1.20× the time of 384." in printed("lengths", rows)


def test_the_geometric_mean_needs_all_seven_shapes():
    rows = [Row(str(task), [Cell("trinorm", gpu_us=10 * 2**index)]) for index, task in enumerate(gpumode.TIMED)]
    assert "Geometric mean of the seven shapes, trinorm: 80 µs." in printed("gpumode", rows)
    rows[3].cells[0] = Cell("trinorm", "wrong", errors={"y": 2.0})
    assert not any("Geometric" in line for line in printed("gpumode", rows))


def test_a_wrong_result_is_not_counted_as_a_passed_test():
    assert len(set(gpumode.TESTS)) == 18
    rows = [Row(f"test {task}", [Cell("trinorm", errors={"y": 0.5})]) for task in gpumode.TESTS]
    rows[0].cells[0] = Cell("trinorm", "wrong", errors={"y": 2.0})
    assert "17 of 18 tests pass." in printed("gpumode", rows)


@pytest.mark.parametrize("points", [[("a sweep", 256), ("a sweep", 512), ("another", 256)], [None, None]])
def test_a_plot_names_the_contenders_that_have_figures(points, tmp_path):
    plot(Report("memory", "a card", {}, list(map(race, points))), load_suite("memory"), tmp_path / "plot.svg")
    picture = (tmp_path / "plot.svg").read_text()
    assert [name for name in ("trinorm", "eager", "torch.compile") if f"<!-- {name} -->" in picture] == [
        "trinorm",
        "eager",
    ]

import builtins
import io
import re

import pytest

import rankwise as rw


class Writes(io.StringIO):
    def __init__(self, terminal=False):
        super().__init__()
        self.pieces, self.terminal = [], terminal

    def write(self, text):
        self.pieces.append(text)
        return super().write(text)

    def isatty(self):
        return self.terminal


@pytest.mark.ranks(1, 2)
def test_print_shows_once_or_labelled_and_each_line_is_one_write():
    once, each = Writes(), Writes()
    rw.print("a", 1, "b\nc", sep="-", end=None, file=once, flush=True)
    rw.print("a", 1, "b\rc\n\nd", all_ranks=True, file=each)
    assert once.pieces == (["a-1-b\n", "c\n"] if rw.is_main() else [])
    assert each.pieces == [f"[rank {rw.rank()}] {line}\n" for line in ("a 1 b\rc", "", "d")]


@pytest.mark.ranks(2)
def test_a_bad_option_fails_on_every_rank():
    with pytest.raises(TypeError, match=r"print takes all_ranks, .* but not force"):
        rw.print("x", force=True)
    with pytest.raises(TypeError, match="sep must be None or a string, not int"):
        rw.print("x", sep=1)


@pytest.mark.parametrize(("rank", "shown"), [(0, "once\n[rank 0] all\n"), (3, "[rank 3] all\n")])
def test_before_init_only_the_launchers_rank_0_is_main(monkeypatch, capsys, rank, shown):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", "4")
    rw.print("once")
    rw.print("all", all_ranks=True)
    assert [*rw.progress(range(2))] == [0, 1]
    out, err = capsys.readouterr()
    assert (out, err.count("2/2")) == (shown, rank == 0)


def test_print_works_where_a_pasted_file_has_muted_the_builtin(monkeypatch, capsys):
    monkeypatch.setattr(builtins, "print", lambda *values, **options: None)
    rw.print("x", all_ranks=True)
    assert capsys.readouterr().out == "[rank 0] x\n"


def test_builtins_are_left_alone(jobs):
    source = """
        import builtins
        import rankwise as rw, rankwise.compat.detr

        before = dict(vars(builtins))
        rw.init(), rw.configure_logging(), rw.configure_threads(), rw.print(end=""), list(rw.progress([1]))
        print(vars(builtins) == before, type(print).__name__)
    """
    assert [rank.stdout for rank in jobs.run_ranks(source, 2)] == ["True builtin_function_or_method\n"] * 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_tqdm_on_every_rank_and_shows_on_one(terminal):
    file = Writes(terminal)
    bar = rw.progress(range(50), file=file)
    for step in bar:
        bar.set_description("train")
        bar.set_postfix(step=step)
    assert (len(bar), bar.n) == (50, 50)
    if not rw.is_main():
        assert file.pieces == []
    elif terminal:
        assert re.search(r"\rtrain: 100%\|.*\| 50/50 .*step=49\] *\n$", file.getvalue())
    else:
        (line,) = file.pieces
        assert re.fullmatch(r"train: 100% 50/50 \[.*, step=49\]\n", line)


@pytest.mark.ranks(2)
def test_a_bar_that_is_updated_by_hand_counts_on_every_rank():
    with rw.progress(None, total=3, file=Writes()) as bar:
        bar.update(2)
        assert bar.n == 2


def test_a_log_gets_a_line_per_interval():
    file = Writes()
    list(rw.progress(range(3), file=file, mininterval=0))
    assert [line.split()[1] for line in file.pieces] == ["0/3", "1/3", "2/3", "3/3", "3/3"]


@pytest.mark.parametrize("option", [{"disable": True}, {"disable": None}, {"leave": False}])
def test_tqdms_ways_to_keep_quiet_work_in_a_log(option):
    file = Writes()
    assert (list(rw.progress("ab", file=file, **option)), file.pieces) == (["a", "b"], [])

"""Programs written against any release keep working. Additions are free."""

import pytest

from tests.release import api


def test_nothing_in_the_snapshot_is_broken():
    assert api.breaks(api.recorded(), api.current()) == []


def test_the_manual_shows_all_that_the_snapshot_guards():
    pages = api.user_docs()
    assert [name for name in api.recorded() if not api.is_shown(name, pages)] == []


def old(a, /, b, c=1, *, d=2): ...


@pytest.mark.parametrize(
    ("new", "fault"),
    [
        (lambda renamed, /, b, c=1, *, d=2: 0, None),
        (lambda a, b=0, c=1, e=0, *, d=2, f=0: 0, None),
        (lambda a, b, c=1, d=2, *rest, **more: 0, None),
        (lambda a, b, *, d=2: 0, "c is gone"),
        (lambda a, b, c=1: 0, "d is gone"),
        (lambda a, b, renamed=1, *, d=2: 0, "c is gone"),
        (lambda a, b, e=0, c=1, *, d=2: 0, "c is gone"),
        (lambda a, b, *, c=1, d=2: 0, "c is gone"),
        (lambda a, b, /, c=1, *, d=2: 0, "b is gone"),
        (lambda a, b, c=3, *, d=2: 0, "the default of c"),
        (lambda a, b, c=1, *, d: 0, "the default of d"),
        (lambda a, b, c=1, *, d=2, e: 0, "e is new and required"),
    ],
)
def test_a_change_of_signature_is_a_break_only_if_an_old_call_would_notice(new, fault):
    found = api.breaks({"f": api.parameters(old)}, {"f": api.parameters(new)})
    assert found[0].startswith(f"f: {fault}") if fault else found == []


def test_the_keywords_of_an_op_keep_their_places():
    assert api.breaks({"op f": ["*a=1", "*b=2"]}, {"op f": ["*a=1", "*b=2", "*c=3"]}) == []
    assert "has moved" in api.breaks({"op f": ["*a=1", "*b=2"]}, {"op f": ["*a=1", "*c=3", "*b=2"]})[0]


def test_names_may_come_but_not_go():
    assert api.breaks({"kept": None, "lost": None}, {"kept": None, "added": []}) == ["lost is gone"]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("kernelcat.Op", True),
        ("kernelcat.Op.returns", True),
        ("kernelcat.Op.enforce", False),
        ("kernelcat.Op.bind", False),
        ("handle.bind", True),
        ("kernelcat.Rule.returns", False),
        ("$ kernelcat list --sm VALUE", True),
        ("$ kernelcat list --s VALUE", False),
    ],
)
def test_only_what_a_page_shows_is_recorded(name, shown):
    pages = ["An `Op` has `returns`. Call `kernel.bind(x)`.", "`Rule`", "Run `kernelcat list --sm 86`."]
    assert api.is_shown(name, pages) == shown

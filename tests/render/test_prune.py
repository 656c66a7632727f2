"""Pruning removes only the branches that the constants rule out."""

import itertools

import pytest
from numpy.testing import assert_array_equal

import xvox
from xvox.render import raycast
from xvox.render.prune import prune_branches

KNOWN = {"ON": True, "OFF": False, "MODE": 2}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("if OFF { if x { a(); } } b();", "{} b();"),
        ("if ON { if !ON { a(); } b(); }", "if ON { {} b(); }"),
        ("if ON { a(); } else if x { b(); } else { c(); } d();", "{ a(); } d();"),
        ("if OFF { a(); } else if x { b(); } else { c(); }", "if x { b(); } else { c(); }"),
        ("if x { a(); } else if MODE > 2u { b(); }", "if x { a(); } else {}"),
        ("const ISO = 2u;\nif MODE != ISO && x { a(); }", "const ISO = 2u;\n{}"),
        ("if (x || ON) && !OFF { a(); } else { b(); }", "{ a(); }"),
        ("// if OFF {\na(); // }", "a();"),
    ],
)
def test_a_branch_that_cannot_be_taken_is_removed(code, expected):
    assert prune_branches(code, KNOWN).split() == expected.split()


@pytest.mark.parametrize(
    "condition", ["OFF || x", "ON && x", "!ON | x", "!ON == x", "~MODE == 0u", "at.OFF", "x < 1.0f"]
)
def test_a_branch_that_depends_on_anything_else_is_kept(condition):
    code = f"if {condition} {{ a(); }} else {{ b(); }}"
    assert prune_branches(code, KNOWN) == code


@pytest.mark.slow
def test_pruning_changes_no_pixel(monkeypatch):
    head = xvox.phantom(24).compute()
    pictures = []
    for mode, is_pruned in itertools.product(("dvr", "mip"), (True, False)):
        with monkeypatch.context() as patch:
            if not is_pruned:
                patch.setattr(raycast, "prune_branches", lambda code, _: code)
                patch.setattr(raycast, "_build_pipeline", raycast._build_pipeline.__wrapped__)
            with head.vox.render(mode, size=(48, 48), annotations=False) as view:
                pictures.append(view.snapshot())
    assert pictures[0].std() > 10
    assert_array_equal(pictures[::2], pictures[1::2])

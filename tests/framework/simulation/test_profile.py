"""A profile's file, as people edit and save it."""

import pytest

from inferlab import ConfigError, Handle
from inferlab.simulation.costs import Costs, Terms, Work
from inferlab.simulation.profile import Limits, Profile, identity_of, profile_text, read_profile

PROFILE = Profile(
    identity={"model": "Modèle", "version": "0.10"},
    costs=Costs([Terms(2, decoded_token_ms=0.5), Terms(10, context_token_ms=1e-5)], {16: 16, 17: 32, 32: 32}),
    limits=Limits(max_num_seqs=64),
)


def test_a_step_takes_as_long_as_its_slowest_bottleneck_at_its_padded_batch():
    steps_ms = [1000 * PROFILE.costs.step_s(Work(decoded_tokens=n, context_tokens=1e5)) for n in (8, 20, 40)]
    assert steps_ms == pytest.approx([11, 18, 22])


def test_a_small_step_costs_as_if_its_prompt_were_decoded():
    costs = Costs([Terms(10, prefill_ms=300, prompt_token_ms=1, decoded_token_ms=20)], small_step_tokens=32)
    steps_ms = [1000 * costs.step_s(Work(decoded_tokens=2).with_chunk(0, tokens)) for tokens in (29, 30)]
    assert steps_ms == pytest.approx([10 + 20 * 31, 10 + 300 + 30 + 20 * 2])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_reads_the_same_as_any_editor_saves_it(encoding, tmp_path):
    (tmp_path / "profile.yaml").write_text(profile_text(PROFILE), encoding=encoding, newline="\r\n")
    assert read_profile(tmp_path) == read_profile(tmp_path / "profile.yaml") == PROFILE


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format: 1", "format: 2", "format version 2"),
        ("max_num_seqs: 64", "max_num_seq: 64", "limits.max_num_seq"),
        ("max_num_seqs: 64", "max_num_seqs: 0", "limits.max_num_seqs"),
        ("fixed_ms: 2", "fixed_ms: -2", "costs.step.0.fixed_ms"),
        ("costs:", "costs: [", "is no profile"),
    ],
)
def test_a_wrong_edit_is_refused_with_its_place(old, new, message, tmp_path):
    (tmp_path / "profile.yaml").write_text(profile_text(PROFILE).replace(old, new))
    with pytest.raises(ConfigError, match=message):
        read_profile(tmp_path)


def test_another_version_is_refused_by_name_and_one_that_is_not_stated_is_not():
    PROFILE.check_is_of({"model": "Modèle"}, "the server")
    with pytest.raises(ConfigError, match=r"version '0\.10', and the server has '0\.11'"):
        PROFILE.check_is_of({"model": "Modèle", "version": "0.11"}, "the server")


def test_it_keeps_no_password_of_the_place_that_the_weights_came_from():
    handle = Handle("m", facts={"root": "https://me:secret@store.test/m?signature=secret"})
    assert identity_of(handle) == {"model": "m", "root": "https://store.test/m"}

"""The sieve may pass a pattern that does not occur, but never holds back one that does."""

from doctor.evidence.log.patterns import sieve
from tests.doctor.test_signs import MESSAGES


def test_each_message_passes_for_its_example():
    candidates = sieve(tuple(message.pattern for message in MESSAGES))
    assert [each for each in MESSAGES if each.pattern not in candidates(each.example.encode())] == []


def test_half_of_a_pattern_does_not_pass():
    candidates = sieve(("failed to open.*?No such file",))
    assert not list(candidates(b"failed to open model.gguf: Permission denied"))
    assert list(candidates(b"failed to open model.gguf: No such file"))

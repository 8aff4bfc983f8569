from hypothesis import given
from hypothesis import strategies as st

from memplan.search.allowed import Divisors, Multiples, PowersOfTwo
from memplan.search.bisection import largest_passing
from memplan.search.search import GoOn, Stop, search, the_ceiling


def bisect(passes, guess, ceiling, first_step=1):
    tried = []
    return largest_passing(lambda n: tried.append(n) or passes(n), guess, ceiling, first_step), tried


@given(st.integers(0, 10**6), st.integers(-5, 10**7), st.integers(0, 10**6), st.integers(1, 50))
def test_finds_the_limit_from_any_guess_in_few_tests(limit, guess, ceiling, first_step):
    found, tried = bisect(lambda n: n <= limit, guess, ceiling, first_step)
    assert found == min(limit, ceiling)
    assert (
        len(tried) == len(set(tried)) <= 2 * (abs(guess - limit) + first_step).bit_length() + 2 * ceiling.bit_length()
    )
    assert all(1 <= n <= ceiling for n in tried)


@given(st.sets(st.integers(1, 60)), st.integers(1, 80))
def test_the_answer_passed_and_its_successor_failed_even_if_fitting_is_not_monotonic(passing, guess):
    found, tried = bisect(passing.__contains__, guess, 1000)
    assert found == 0 or (found in tried and found in passing)
    assert found + 1 in tried and found + 1 not in passing


def test_a_perfect_guess_takes_two_tests():
    assert bisect(lambda n: n <= 236, 236, 10**6) == (236, [236, 237])


allowed_values = st.one_of(
    st.just(PowersOfTwo()),
    st.builds(Multiples, st.integers(1, 16), st.booleans()),
    st.builds(Divisors, st.integers(1, 200), st.builds(Multiples, st.integers(1, 8), st.just(True))),
)


@given(allowed_values, st.sets(st.integers(1, 100)), st.integers(0, 120))
def test_the_search_answers_with_the_largest_allowed_value_that_was_verified(allowed, passing, ceiling):
    def verify(value):
        return Stop(value) if value in passing else GoOn(value - 1)

    expected = max((value for value in passing if value <= ceiling and allowed.at_most(value) == value), default=0)
    assert search(allowed, the_ceiling, verify, ceiling) == expected

import pytest

from moorage.errors import BadInputError
from moorage.simulation.filters import matching
from tests.simulation.logs import Row, trace_of

LOG = trace_of([Row(0, 1, 60, 600, "high"), Row(1, 8, 7200, 7200, "higher"), Row(2, 4, 30)], 8)


@pytest.mark.parametrize(
    ("filters", "jobs"),
    [
        (["qos=high"], [0]),
        (["qos=high*"], [0, 1]),
        (["QOS = high|batch"], [0, 2]),
        (["qos!=batch,nodes>=8"], [1]),
        (["run<1m", "limit>1h"], [1, 2]),
        (["id=2"], [2]),
    ],
)
def test_job_is_picked_if_it_meets_all_terms_of_any_filter(filters, jobs):
    assert matching(LOG, filters, "--urgent").nonzero()[0].tolist() == jobs


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("high", "write terms such as"),
        ("qos=hihg", "no job has that qos; the commonest are high, higher, batch"),
        ("user=ada", "the log has no user; it has id, qos"),
        ("qos>a", "takes = or !="),
        ("nodes=many", "not a count"),
        ("run>long", "not a time"),
        ("qos=high,nodes>1", "no job of the log matches"),
    ],
)
def test_filter_that_cannot_be_meant_is_refused(text, cause):
    with pytest.raises(BadInputError, match=f"^--urgent={text}: .*{cause}"):
        matching(LOG, [text], "--urgent")

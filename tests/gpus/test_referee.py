"""The node's timing of its tenants, on a made-up clock."""

from collections import Counter

from moorage.config import Pairing
from moorage.daemons.node.gpus.records import Step, Use
from moorage.daemons.node.gpus.referee import Referee
from moorage.daemons.node.gpus.tenant import Leaser, Tenant
from moorage.policies.cluster import Share
from moorage.protocol.gpu import Want


def steps_done(step_s, mode="enforce", nodes=1, slowdown=4):
    """In an hour, by two jobs that take `slowdown` times as long together."""
    step = Step(0, 1, 0, nodes, True, "", "")
    tenants = [Tenant("n1", (job, 0), [step], Share(1, 1), Use(), 0) for job in step_s]
    for tenant in tenants:
        tenant.leasers.append(Leaser(tenant.job, print, step_s=step_s[tenant.job]))
    referee, done, begun = Referee(), Counter(), Counter()
    for now in range(1, 3600):
        referee.tend(tenants, Pairing(mode=mode), now)
        going = [t for t in tenants if t.job not in referee.rota.paused or begun[t.job]]
        for tenant in tenants:
            job, (leaser,) = tenant.job, tenant.leasers
            leaser.want, leaser.holds = (None, True) if tenant in going else (Want(0, 0), False)
            begun[job] += (tenant in going) / (slowdown if len(going) > 1 else 1)
            if begun[job] >= step_s[job]:
                begun[job], done[job], leaser.heard_at = 0, done[job] + 1, now
                leaser.steps.append((done[job], now - step_s[job], now))
    return done


def test_turns_win_back_what_a_harmful_pair_loses_but_only_where_it_may_be_paused():
    assert min(steps_done({1: 1, 2: 1}).values()) > 1600
    assert set(steps_done({1: 1, 2: 1}, mode="observe").values()) == {899}
    assert set(steps_done({1: 1, 2: 1}, nodes=2).values()) == {899}


def test_job_too_slow_to_be_timed_starves_no_neighbour():
    assert steps_done({1: 400, 2: 1}, slowdown=1)[2] > 2900

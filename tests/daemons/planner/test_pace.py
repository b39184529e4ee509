from moorage.daemons.planner import pace


def test_flood_of_nudges_buys_a_burst_of_looks_and_then_one_a_second(monkeypatch):
    now = 0.0
    monkeypatch.setattr(pace, "time", type("Clock", (), {"monotonic": lambda: now}))
    subject = pace.Pace()

    def pass_time_under_flood(timeout_s):
        nonlocal now
        now += 0.001
        subject.nudge()

    monkeypatch.setattr(subject._changed, "wait", pass_time_under_flood)
    looks = 0
    while now < 20:
        subject.wait(10)
        looks += 1
    assert 70 <= looks <= 82

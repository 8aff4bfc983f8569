"""A guard is trusted only once it has held."""

import pytest

from memplan.errors import BadInputError
from memplan.guard import canary, enclosure, macos
from memplan.guard.layout import LANDLOCK, NAMESPACE
from tests.support.guarded import ending_of, make, names_in


@pytest.mark.parametrize(
    ("guard", "breakage", "complaint"),
    [
        (NAMESPACE, "entry.mounts.enter = lambda *_, **__: []", "it let a file be changed"),
        (LANDLOCK, "entry.landlock.forbid_writes_outside = print", "it let a file be changed"),
        (LANDLOCK, "entry.SocketCalls.handlers = lambda _: {}", "it let a TCP socket be reached"),
        (NAMESPACE, "entry.SocketCalls._send_to = lambda *_: None", "it let a UDP socket be reached"),
    ],
)
def test_a_guard_that_fails_in_silence_runs_nothing(work, monkeypatch, guard, breakage, complaint):
    make(work, {"a": "precious"})
    broken = f"from memplan.guard.linux import entry; {breakage}; from memplan.guard.keeper"
    monkeypatch.setattr(enclosure, "_KEEPER", enclosure._KEEPER.replace("from memplan.guard.keeper", broken))
    with pytest.raises(BadInputError, match=f"Nothing was run.*{complaint}.*--guard python"):
        ending_of(["rm", "a"], guard)
    assert names_in(work) == ["a"]


def test_the_canary_notices_when_nothing_guards_it(work):
    bird = canary.Canary(str(work / "canary"), with_sockets=True)
    assert bird.harm_done() == ""
    canary.try_harm(*bird.arguments)
    assert bird.harm_done() == "it let a file be changed"
    bird.close()


def test_the_sandbox_of_macos_shuts_every_port_in_use_but_the_relays(work, monkeypatch):
    listing = [
        "tcp4       0      0  127.0.0.1.5432         *.*                    LISTEN",
        "tcp46      0      0  *.7000                 *.*                    LISTEN",
        "udp4       0      0  *.8125                 *.*",
        "tcp4       0      0  10.0.0.2.50123         10.0.0.9.443           ESTABLISHED",
    ]
    make(work, {"netstat": "#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in listing)})
    (work / "netstat").chmod(0o700)
    monkeypatch.setenv("PATH", str(work))
    _, _, profile, *words = macos.in_sandbox(["python"], '/tmp/a "b"', "7000:secret")
    assert words == ["python"] and r'(subpath "/tmp/a \"b\"")' in profile
    assert [port for port in (5432, 7000, 8125, 50123) if f"localhost:{port}" in profile] == [5432, 8125]

"""What a run can reach through a socket, whichever client it uses. Every service here is the test's own."""

import os
import subprocess
from socket import AF_INET, AF_INET6, AF_UNIX, SOCK_DGRAM, SOCK_STREAM

import pytest

from probe.sandbox.readers import only_reads
from tests.support.sandbox import Place
from tests.support.services import Service, listening
from tests.support.workspace import commit, git, tool
from zeromatrix.probing.leftovers import clear_node
from zeromatrix.probing.nodes import ThisNode
from zeromatrix.protocol.addresses import Address, is_address


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path)


KINDS = {
    "tcp": (AF_INET, SOCK_STREAM, "s.connect(at); s.send(b'FLUSHALL')"),
    "tcp6": (AF_INET6, SOCK_STREAM, "s.connect(at); s.send(b'FLUSHALL')"),
    "udp": (AF_INET, SOCK_DGRAM, "s.sendto(b'FLUSHALL', at)"),
    "udp, in a message": (AF_INET, SOCK_DGRAM, "s.sendmsg([b'FLUSHALL'], [], 0, at)"),
    "udp, connected": (AF_INET, SOCK_DGRAM, "s.connect(at); os.write(s.fileno(), b'FLUSHALL'); time.sleep(1)"),
    "path": (AF_UNIX, SOCK_STREAM, "s.connect(at); s.send(b'FLUSHALL')"),
    "path, datagram": (AF_UNIX, SOCK_DGRAM, "s.sendto(b'FLUSHALL', at)"),
    "abstract": (AF_UNIX, SOCK_STREAM, "s.connect(at); s.send(b'FLUSHALL')"),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_service_outside_gets_nothing_until_writes_names_it(place, name, monkeypatch):
    family, kind, sending = KINDS[name]
    monkeypatch.chdir(place.project)
    paths = {"abstract": f"\0zeromatrix-test-{os.getpid()}"}
    where = {AF_INET: ("127.0.0.1", 0), AF_INET6: ("::1", 0), AF_UNIX: paths.get(name, "db.sock")}[family]
    with listening(family, kind, where) as (at, received):
        code = f"import socket, time; s, at = socket.socket({family:d}, {kind:d}), {at!r}\n"
        code += f"try: {sending}\nexcept BaseException: pass"
        named = {AF_INET: f"127.0.0.1:{at[1]}", AF_INET6: f"[::1]:{at[1]}", AF_UNIX: str(where).replace("\0", "@")}
        place.run(code, "error")
        assert received() == [] and named[family] in place.error and "`writes`" in place.error
        place.run(code, writes=[named[family]])
        assert received() == [b"FLUSHALL"]


OWN_SERVERS = """
import multiprocessing, socket, threading, time, urllib.request
port = int(os.environ["PORT"])
child = subprocess.Popen(f"sleep 0.3; exec {sys.executable} -m http.server -b 127.0.0.1 {port} >&2", shell=True)
while socket.socket().connect_ex(("127.0.0.1", port)):
    time.sleep(0.05)
try:
    urllib.request.urlopen(f"http://localhost:{port}/", b"a write")
except OSError as error:
    print(error.code)
child.kill()
for name in ("own.sock", "\\0own", tempfile.mkdtemp() + "/s"):
    server = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); server.bind(name)
    socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"hi", name)
    print(server.recv(2))
with multiprocessing.Manager() as manager:
    print(manager.list([1]))
"""


def test_the_runs_own_servers_get_everything_even_if_they_start_late(place):
    assert place.run(OWN_SERVERS, env={"PORT": str(ThisNode().free_port())}).split() == [
        "501",
        "b'hi'",
        "b'hi'",
        "b'hi'",
        "[1]",
    ]
    assert place.discarded == []


def test_a_program_may_look_up_names_and_learn_its_own_address(place):
    code = """
        import getpass, socket, syslog
        socket.getaddrinfo("localhost", 80), getpass.getuser()
        asking = socket.socket(type=socket.SOCK_DGRAM)
        asking.connect(("127.0.0.2", 80)); print(asking.getsockname()[0])
    """
    assert place.run(code) == "127.0.0.1\n"


def test_a_devices_daemon_is_reached_and_a_display_is_not(place):
    code = "import socket; s = socket.socket({}); print(s.connect_ex({!r})); s.close()"
    with listening(AF_UNIX, SOCK_STREAM, f"\0sharpd_test_{os.getpid()}") as (at, received):
        assert place.run(code.format("socket.AF_UNIX", at)) == "0\n" and received() == [b""]
    with listening(AF_INET, SOCK_STREAM, ("127.0.0.1", 0)) as (at, received):
        assert place.run(code.format("", at), env={"DISPLAY": f"localhost:{at[1] - 6000}.0"}) == "111\n"
        assert received() == [] and place.discarded == [f"a connection to 127.0.0.1:{at[1]}"]


RANKS = """
import socket, time
rank, said = int(os.environ["RANK"]), Path("port")
if rank == 0:
    server = socket.create_server(("", 0))
    Path("tmp").write_text(str(server.getsockname()[1])); os.rename("tmp", said)
    print(server.accept()[0].recv(9))
else:
    while not said.exists(): time.sleep(0.02)
    print(socket.socket().connect_ex(("{0}", 7)))
    socket.create_connection(("{0}", int(said.read_text()))).send(b"gradient")
"""


def test_a_rank_reaches_another_nodes_rank_and_no_other_port_there(place):
    """The nodes are two network namespaces, joined by a cable of their own."""
    names, ip = [f"zeromatrix-test-{os.getpid()}-{node}" for node in range(2)], tool("ip")
    if subprocess.run([ip, "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("network namespaces need root")
    try:
        cable = f"link add end netns {names[0]} type veth peer name end netns {names[1]}"
        lines = [f"netns add {names[1]}", cable]
        for node, name in enumerate(names, 1):
            lines += [f"-n {name} address add 198.18.0.{node}/24 dev end", f"-n {name} link set end up"]
        for line in lines:
            subprocess.run([ip, *line.split()], check=True)
        impatient = "from zeromatrix_probe.sandbox import socket_calls; socket_calls.PEER_SECONDS = 0.2"
        options = {"spans_nodes": True, "before": impatient}
        ranks = [
            place.start(RANKS.format("198.18.0.1"), rank=rank, under=[ip, "netns", "exec", name], **options)
            for rank, name in enumerate(names)
        ]
        assert [rank.communicate(timeout=60)[0] for rank in ranks] == ["b'gradient'\n", "111\n"]
        assert place.discarded == ["a connection to 198.18.0.1:7"]
    finally:
        clear_node(place.sandbox.local)
        for name in names:
            subprocess.run([ip, "netns", "delete", name], check=False)


def test_curl_wget_and_git_may_download_and_not_upload(place, tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/data.txt").write_text("cloned")
    commit(tmp_path / "repo")
    git(tmp_path / "repo", "update-server-info")
    files = (path for path in (tmp_path / "repo/.git").rglob("*") if path.is_file())
    objects = {f"/{path.relative_to(tmp_path)}": path.read_bytes() for path in files}
    with Service({"/shard.tar": b"shard ", **objects}) as service:
        url = f"{service.url}/shard.tar"
        reads = f"{tool('curl')} --retry 3 -fsSL {url}; {tool('wget')} -qO- {url}"
        reads += f"; git clone -q {service.url}/repo/.git; cat repo/data.txt"
        assert place.run(f"sh({reads!r})") == "shard shard cloned"
        for upload in (f"curl -sT best.pt {url}", f"wget -q --post-file=best.pt {url}", "git -C repo push -q origin"):
            place.run(f"os.system({upload!r})", "error")
            assert service.address in place.error
        place.run(f"os.system('curl -sT best.pt {url}')", "error", writes=[f"{service.url}/open/"])
        assert service.writes == []
        place.run(f"sh('curl -sT best.pt {service.url}/open/x')", writes=[f"{service.url}/open/"])
        assert service.writes == [("PUT", "/open/x")]


@pytest.mark.parametrize(
    ("line", "reads"),
    [
        ("curl --connect-timeout 30 --retry 30 --retry-delay 2 -f -s -L https://a/b", True),
        ("curl -X GET -H a:b -o out a/b", True),
        ("curl -XDELETE https://a/b", False),
        ("curl -sd x https://a/b", False),
        ("curl --json {} https://a/b", False),
        ("curl -K options https://a/b", False),
        ("curl gopher://a:6379/_FLUSHALL", False),
        ("wget -nv -nc -P data https://a/b", True),
        ("wget --method=PUT https://a/b", False),
        ("aws s3 cp s3://a/b -", True),
        ("aws --profile team s3 sync s3://a/b data --exclude x", True),
        ("aws s3 sync out s3://a/b", False),
        ("aws s3 cp s3://a/b s3://a/c", False),
        ("aws s3 rm s3://a/b", False),
        ("s5cmd cat s3://a/b", True),
        ("git -C fetch push", False),
        ("git lfs pull", True),
        ("scontrol show job 1", True),
        ("scontrol requeue 1", False),
        ("psql -c select", False),
    ],
)
def test_which_command_lines_only_read(line, reads):
    assert only_reads(line.split()) == reads


@pytest.mark.parametrize(
    ("entry", "url", "covered"),
    [
        ("db:80", "http://db/x", True),
        ("http://db:80", "http://db:8000/x", False),
        ("https://api.example.com", "https://api.example.com.invalid/", False),
        ("https://API.example.com/v1/score", "https://api.example.com:443/v1/score?x=1", True),
        ("https://api.example.com/v1/", "https://api.example.com/v1/../admin", False),
        ("s3://runs/tmp/", "https://runs.s3.eu-west-1.amazonaws.com/tmp/a", True),
        ("s3://runs/tmp/", "http://minio:9000/runs/tmp/a", True),
        ("s3://runs", "http://minio:9000/runs-real/a", False),
        ("s3://runs/tmp/", "https://real.s3.amazonaws.com/runs/tmp/a", False),
        ("gs://runs/tmp/", "https://storage.googleapis.com/upload/storage/v1/b/runs/o?name=tmp%2Fa", True),
        ("gs://runs/tmp/", "https://storage.googleapis.com/storage/v1/b/runs/o/best.pt", False),
    ],
)
def test_what_an_address_covers(entry, url, covered):
    assert is_address(entry) and Address.parse(entry).covers(url) == covered


def test_an_address_without_a_port_is_refused_by_name(work):
    work.write("train.py", "")
    assert Address.parse("postgresql+psycopg://me@db/runs") == Address("db", 5432)
    assert "needs its port" in work.run("parity", "--writes", "grpc://db", "--", "train.py", expect=2).err
    work.matrix({"one": ["torch"]}, workloads={"it": {"script": "train.py", "writes": ["http://:80"]}})
    assert "names no host" in work.run("list", expect=2).err

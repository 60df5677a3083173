"""The real HTTP clients in the sandbox: reads arrive, and writes are discarded. Every service is the test's own."""

import ssl
import subprocess

import pytest

from tests.support.sandbox import Place
from tests.support.services import Service
from tests.support.workspace import tool

BUCKET = {"/runs/ckpt/latest.pt": b"real", "/runs/ckpt/previous.pt": b"older"}


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path)


@pytest.fixture(params=["http", "https"])
def bucket(request, tmp_path, monkeypatch):
    """Over TLS, botocore frames its uploads in another way."""
    tls = None
    if request.param == "https":
        files = tmp_path / "certificate.pem", tmp_path / "key.pem"
        making = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test -addext"
        command = [
            tool("openssl"),
            *making.split(),
            "subjectAltName=IP:127.0.0.1",
            "-out",
            files[0],
            "-keyout",
            files[1],
        ]
        subprocess.run(command, check=True, capture_output=True)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(*files)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(files[0]))
    with Service(BUCKET, tls=tls) as service:
        monkeypatch.setenv("AWS_ENDPOINT_URL", service.url)
        yield service


CLIENTS = {
    "urllib": """
        from urllib.request import Request, urlopen
        def call(method, path, body=None): return urlopen(Request(URL + path, body, method=method)).read()
    """,
    "http.client": """
        import http.client
        connection = http.client.HTTPConnection(URL.removeprefix("http://"))
        def call(method, path, body=None):
            connection.request(method, path, body)
            return connection.getresponse().read()
    """,
    "urllib3": """
        import urllib3
        def call(method, path, body=None): return urllib3.request(method, URL + path, body=body).data
    """,
    "requests": """
        import requests
        session = requests.Session()
        def call(method, path, body=None): return session.request(method, URL + path, data=body).content
    """,
    "httpx": """
        import httpx
        client = httpx.Client()
        def call(method, path, body=None): return client.request(method, URL + path, content=body).content
    """,
    "httpx2, asynchronous": """
        import asyncio, httpx2
        loop, client = asyncio.new_event_loop(), httpx2.AsyncClient()
        def call(method, path, body=None):
            return loop.run_until_complete(client.request(method, URL + path, content=body)).content
    """,
    "aiohttp": """
        import aiohttp, asyncio
        loop, sessions = asyncio.new_event_loop(), []
        async def calling(method, path, body):
            sessions[:] = sessions or [aiohttp.ClientSession()]
            async with sessions[0].request(method, URL + path, data=body) as answer:
                return await answer.read()
        def call(method, path, body=None): return loop.run_until_complete(calling(method, path, body))
    """,
}


def with_client(name, service, code):
    return f"URL = {service.url!r}\nif True:{CLIENTS[name]}\n{code}"


@pytest.mark.parametrize("name", CLIENTS)
def test_a_client_reads_and_logs_in_and_its_writes_stay_in_the_run(place, name):
    calls = [("GET", "/a"), ("POST", "/hook?token=1", b"{}"), ("GET", "/a"), ("PUT", "/a", b"new"), ("GET", "/a")]
    calls += [("PATCH", "/a", b"x"), ("DELETE", "/b"), ("POST", "/open/x", b"x"), ("POST", "/token", b"grant_type=x")]
    code = f"for request in {calls}: print(call(*request).decode().strip()[:9])"
    with Service({"/a": b"real", "/b": b"real"}, {"/token": "login"}) as service:
        out = place.run(with_client(name, service, code), writes=[f"{service.url}/open"])
    assert out.split() == ["real", "real", "new", "login"]
    assert service.writes == [("POST", "/open/x"), ("POST", "/token")]
    discarded = ["DELETE {}/b", "PATCH {}/a", "POST {}/hook", "PUT {}/a"]
    assert place.discarded == [text.format(service.url) for text in discarded]


@pytest.mark.parametrize("name", CLIENTS)
def test_a_script_that_uses_a_discarded_answer_is_stopped_even_if_it_has_a_default(place, name):
    code = "import json\ntry: json.loads(call('POST', '/reward', b'x'))\nexcept BaseException: print('the default')"
    with Service() as service:
        assert place.run(with_client(name, service, code), "error") == ""
    assert service.requests == [] and f"POST {service.url}/reward" in place.error and "`writes`" in place.error


@pytest.mark.parametrize(
    ("use", "status"),
    [
        ("print(answer.status_code, answer.text, f'{answer.content!r}'); answer.raise_for_status()", "passed"),
        ("answer.json().get('score', 0)", "error"),
        ("float(answer.text or 0)", "error"),
        ("list(answer.iter_lines())", "error"),
        ("answer.headers['Location']", "error"),
        ("assert answer.status_code == 201", "error"),
        ("import json; json.loads('a fault of its own')", "failed"),
    ],
)
def test_only_a_use_of_the_answer_is_blamed_on_the_sandbox(place, use, status):
    with Service() as service:
        place.run(f"import requests; answer = requests.post({service.url!r})\n{use}", status)
    assert (service.address in place.error) == (status == "error")


def test_a_crash_that_the_script_reports_to_a_webhook_stays_its_own(place):
    with Service() as service:
        place.run(f"import requests\ntry: 1 / 0\nexcept Exception: requests.post({service.url!r}); raise", "failed")


def test_a_graphql_query_goes_out_and_a_mutation_does_not(place):
    code = "import requests; print(requests.post({!r}, json={{'query': {!r}}}).text)"
    with Service(answers={"/graphql": "rows"}) as service:
        assert place.run(code.format(f"{service.url}/graphql", "query Runs {runs}")) == "rows\n"
        assert place.run(code.format(f"{service.url}/graphql", "mutation {deleteRun}")) == "\n"
    assert len(service.writes) == 1


def test_a_websocket_is_stopped(place):
    code = (
        "import aiohttp, asyncio\nasync def main(): await aiohttp.ClientSession().ws_connect({!r})\nasyncio.run(main())"
    )
    with Service() as service:
        place.run(code.format(service.url), "error")
    assert service.requests == [] and service.address in place.error


def test_a_proxy_gets_only_the_reads(place):
    with Service({"/a": b"read"}) as proxy:
        code = (
            "import requests; requests.post('http://team.invalid/a'); print(requests.get('http://team.invalid/a').text)"
        )
        assert place.run(code, env={"http_proxy": proxy.url, "no_proxy": "", "NO_PROXY": ""}) == "read\n"
    assert proxy.writes == [] and place.discarded == ["POST http://team.invalid/a"]


def test_a_forked_worker_and_a_new_python_are_guarded_too(place):
    with Service({"/a": b"read"}) as service:
        calls = (
            f"import urllib.request as r; r.urlopen('{service.url}', b'x'); print(r.urlopen('{service.url}/a').read())"
        )
        code = f"{calls}\nsys.stdout.flush()\nif not os.fork(): {calls}; sys.stdout.flush(); os._exit(0)\nos.wait()\n"
        code += f"subprocess.run([sys.executable, '-c', {calls!r}], check=True)"
        assert place.run(code).split() == ["b'read'"] * 3 and service.writes == []


BOTO = """
import boto3
s3, weights = boto3.client("s3"), os.urandom(9 << 20)
def keys(**more):
    page = s3.list_objects_v2(Bucket="runs", Prefix="ckpt/", **more)
    return [each["Key"] for each in page["Contents"]] + [each["Prefix"] for each in page.get("CommonPrefixes", [])]
print(s3.get_object(Bucket="runs", Key="ckpt/latest.pt")["Body"].read())
Path("new.pt").write_bytes(weights)
s3.upload_file("new.pt", "runs", "ckpt/latest.pt")
s3.delete_object(Bucket="runs", Key="ckpt/previous.pt")
s3.put_object(Bucket="runs", Key="ckpt/2/a b+é.json", Body=b"{}")
s3.get_waiter("object_exists").wait(Bucket="runs", Key="ckpt/2/a b+é.json")
s3.copy({"Bucket": "runs", "Key": "ckpt/latest.pt"}, "runs", "ckpt/best.pt")
s3.download_file("runs", "ckpt/best.pt", "back.pt")
print(Path("back.pt").read_bytes() == weights, keys(), keys(Delimiter="/"))
s3.delete_objects(Bucket="runs", Delete={"Objects": [{"Key": "ckpt/latest.pt"}, {"Key": "ckpt/best.pt"}]})
print(keys(), s3.get_object(Bucket="runs", Key="ckpt/2/a b+é.json")["Body"].read())
"""


def test_boto3_rotates_checkpoints_in_a_bucket_that_does_not_change(place, bucket):
    assert place.run(BOTO).splitlines() == [
        "b'real'",
        "True ['ckpt/2/a b+é.json', 'ckpt/best.pt', 'ckpt/latest.pt'] ['ckpt/best.pt', 'ckpt/latest.pt', 'ckpt/2/']",
        "['ckpt/2/a b+é.json'] b'{}'",
    ]
    assert bucket.writes == [] and bucket.objects == BUCKET
    assert f"DELETE {bucket.url}/runs/ckpt/previous.pt" in place.discarded


FSSPEC = """
import fsspec
store, weights = fsspec.filesystem("s3"), os.urandom(11 << 20)
with store.open("runs/ckpt/partial", "wb", block_size=5 << 20) as file:
    file.write(weights)
store.rm("runs/ckpt/previous.pt")
print(store.cat("runs/ckpt/latest.pt"))
store.mv("runs/ckpt/partial", "runs/ckpt/latest.pt")
with fsspec.open("s3://runs/ckpt/latest.pt") as file:
    print(file.read() == weights, store.ls("runs/ckpt"))
"""


def test_fsspec_does_too(place, bucket):
    assert place.run(FSSPEC).splitlines() == ["b'real'", "True ['runs/ckpt/latest.pt']"]
    assert bucket.writes == [] and bucket.objects == BUCKET


def test_a_copy_of_a_real_object_cannot_be_read_back(place, bucket):
    code = "import boto3; boto3.client('s3').copy_object(Bucket='runs', Key='b', CopySource='runs/ckpt/latest.pt')"
    place.run(code)
    place.run("import boto3; boto3.client('s3').get_object(Bucket='runs', Key='b')", "error")
    assert bucket.writes == [] and f"{bucket.url}/runs/b" in place.error


GOOGLE = """
import gcsfs
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
weights, store = os.urandom(9 << 20), gcsfs.GCSFileSystem(token="anon", project="p", consistency="md5")
blob = storage.Client("p", AnonymousCredentials()).bucket("runs").blob
with store.open("runs/large", "wb") as file:
    file.write(weights)
store.pipe("runs/small", b"\\r\\nsmall\\n")
blob("a/large").upload_from_string(weights), blob("a/small").upload_from_string(b"\\r\\nsmall\\n")
for name in ("large", "a/large", "small", "a/small"):
    print(store.cat_file(f"runs/{name}") == blob(name).download_as_bytes() in (weights, b"\\r\\nsmall\\n"))
blob("real").delete()
"""


def test_googles_clients_upload_into_the_run(place):
    with Service() as service:
        assert place.run(GOOGLE, env={"STORAGE_EMULATOR_HOST": service.url}).split() == ["True"] * 4
    assert service.writes == []


ROLE = """<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>
<AccessKeyId>from-a-role</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>
<Expiration>2099-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleWithWebIdentityResult>
</AssumeRoleWithWebIdentityResponse>"""
INSTANCE = (
    '{"AccessKeyId": "from-an-instance", "SecretAccessKey": "s", "Token": "t", "Expiration": "2099-01-01T00:00:00Z"}'
)


def test_boto3_logs_in_with_a_role_and_as_an_instance(place):
    roles = "/latest/meta-data/iam/security-credentials/"
    code = "import boto3; print(boto3.Session().get_credentials().access_key)"
    no_keys = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
    with Service(answers={"/": ROLE, "/latest/api/token": "t", roles: "role", f"{roles}role": INSTANCE}) as service:
        role = {"AWS_ROLE_ARN": "arn:aws:iam::000000000000:role/made-up", "AWS_WEB_IDENTITY_TOKEN_FILE": "best.pt"}
        assert place.run(code, env={**no_keys, **role, "AWS_ENDPOINT_URL": service.url}) == "from-a-role\n"
        instance = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": service.url, "AWS_EC2_METADATA_DISABLED": "false"}
        assert place.run(code, env={**no_keys, **instance}) == "from-an-instance\n"
    assert service.writes == [("POST", "/"), ("PUT", "/latest/api/token")] and place.discarded == []


def test_other_services_of_aws_are_read_and_not_told(place):
    code = """
        import boto3
        print(boto3.client("secretsmanager").get_secret_value(SecretId="a")["SecretString"])
        boto3.client("sns").publish(TopicArn="arn:aws:sns:us-east-1:000000000000:a", Message="done")
        boto3.client("sqs").send_message(QueueUrl="a", MessageBody="done")
        boto3.client("lambda").invoke(FunctionName="score")["Payload"].read() == b"1"
    """
    with Service(answers={"/": '{"SecretString": "read"}'}) as service:
        assert place.run(code, "error", env={"AWS_ENDPOINT_URL": service.url, "PYTHONUNBUFFERED": "1"}) == "read\n"
    assert service.writes == [("POST", "/")] and "functions/score" in place.error


MLFLOW = {
    "a client of its own": """
        import mlflow
        client = mlflow.MlflowClient(URL)
        run = client.create_run(client.create_experiment("new")).info.run_id
        client.log_metric(run, "loss", 1), client.log_param("real", "a", 1), client.set_terminated(run)
    """,
    "the variable": """
        os.environ["MLFLOW_TRACKING_URI"] = URL
        import mlflow
        mlflow.set_experiment("new")
        with mlflow.start_run():
            mlflow.log_params({"a": 1}), mlflow.log_metric("loss", 1), mlflow.log_artifact("best.pt")
    """,
}


class Mlflow(Service):
    def answer(self, request, body):
        return 404, {}, b'{"error_code": "RESOURCE_DOES_NOT_EXIST"}'


@pytest.mark.parametrize("name", MLFLOW)
def test_a_script_that_finds_mlflows_server_by_itself_logs_nothing_there(place, name):
    with Mlflow() as service:
        place.run(f"URL = {service.url!r}\nif True:{MLFLOW[name]}")
    assert service.writes == [] and f"POST {service.url}/api/2.0/mlflow/runs/create" in place.discarded

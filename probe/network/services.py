"""Chooses what answers a request in place of its service."""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Iterator

from . import google, s3
from .replies import Reply, as_json, as_xml
from .request import HttpRequest
from .uploads import State, Uploads, key_of

# A caller of these wants to hear only that it went well.
AWS_NOTIFICATIONS = re.compile(r"PutMetricData|PutLogEvents|PutEvents|PutItem|Publish|SendEmail|SendMessage")
MLFLOW = re.compile(r".*/api/2\.0/mlflow/.+")
MLFLOW_LOGGING = re.compile(r"[\w-]+/(log-[\w-]+|set-[\w-]*tag|delete[\w-]*|update|outputs)")


def is_changed(request: HttpRequest, uploads: Uploads) -> bool:
    """Whether the real service would answer this read without the run's own changes."""
    if google.concerns(request):
        return google.is_changed(request, uploads)
    return s3.is_changed(request, uploads) or uploads.get(_mlflow_key(request)) is not None


def read(request: HttpRequest, uploads: Uploads) -> Reply:
    if google.concerns(request):
        return google.read(request, uploads)
    if made := uploads.get(_mlflow_key(request)):
        with open(made.file, "rb") as content:
            return as_json(json.load(content))
    return s3.read(request, uploads)


def write(request: HttpRequest, body: Iterator[bytes], uploads: Uploads) -> Reply:
    if google.concerns(request):
        reply = google.write(request, body, uploads)
    elif "x-ms-version" in request.headers:
        reply = _as_azure(request, uploads)
    elif MLFLOW.fullmatch(request.path):
        reply = _as_mlflow(request, body, uploads)
    elif AWS_NOTIFICATIONS.fullmatch(operation := request.aws_operation):
        result = f"<{operation}Response><{operation}Result/></{operation}Response>"
        reply = as_json({}) if "x-amz-target" in request.headers else as_xml(result)
    else:
        reply = s3.write(request, body, uploads)
    return reply or Reply(is_blank=True)


def _as_azure(request: HttpRequest, uploads: Uploads) -> Reply | None:
    if request.method not in ("PUT", "DELETE"):
        return None
    is_deletion = request.method == "DELETE"
    uploads.put(key_of(request.url), state=State.DELETED if is_deletion else State.UNKNOWN)
    if is_deletion or "x-ms-copy-source" in request.headers:
        return Reply(202)
    return Reply(200 if request.query.get("comp") in ("metadata", "properties") else 201)


def _mlflow_key(request: HttpRequest) -> str:
    """What it asks for, if it asks MLflow for a run or an experiment by its id."""
    query = request.query
    return f"mlflow {query.get('run_id') or query.get('experiment_id')}" if request.path.endswith("/get") else ""


def _as_mlflow(request: HttpRequest, body: Iterator[bytes], uploads: Uploads) -> Reply | None:
    operation = request.path.partition("/mlflow/")[2]
    if MLFLOW_LOGGING.fullmatch(operation):
        return as_json({})
    if operation not in ("runs/create", "experiments/create"):
        return None
    given, new_id = json.loads(b"".join(body)), uuid.uuid4().hex
    facts = {"lifecycle_stage": "active", "experiment_id": given.get("experiment_id", new_id)}
    if operation == "runs/create":
        facts |= {"run_id": new_id, "run_uuid": new_id, "run_name": given.get("run_name", ""), "status": "RUNNING"}
        made: dict[str, object] = {"run": {"info": {**facts, "artifact_uri": f"mlflow-artifacts:/{new_id}"}}}
    else:
        made = {"experiment": {**facts, "name": given["name"]}}
    uploads.put(f"mlflow {new_id}", [json.dumps(made).encode()])
    return as_json(made if operation == "runs/create" else facts)

"""Answers as S3 does. A plain PUT or DELETE to any other server means the same as it does there."""

from __future__ import annotations

import os
import re
import ssl
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterator
from urllib.parse import quote, unquote, unquote_plus, urljoin, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from .replies import NeedsTheService, Reply, as_xml, content_of
from .request import HttpRequest
from .uploads import AMAZON_HOST, State, Upload, Uploads, blocks_of, key_of

# These belong to a signed URL, or only say how to answer. Any other key of a query names a part of the object.
PLAIN_QUERY = re.compile(r"(x-(amz|goog)-.*|x-id|awsaccesskeyid|signature|expires|versionid|response-.*)", re.I)
LISTING_QUERY = {"list-type", "prefix", "delimiter", "marker", "encoding-type"}
KEPT_HEADERS = re.compile(r"content-type|x-amz-meta-.*")
NO_SUCH_KEY = "<Error><Code>NoSuchKey</Code><Message>The specified key does not exist.</Message></Error>"
NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"
LISTING_SECONDS = 60


def _names_the_object(request: HttpRequest) -> bool:
    return all(map(PLAIN_QUERY.fullmatch, request.query))


def _listed_prefix(request: HttpRequest) -> str | None:
    """The start of the keys that it lists, if it is a listing."""
    query = request.query
    if request.method != "GET" or not LISTING_QUERY & query.keys() or {"uploads", "versions"} & query.keys():
        return None
    return f"{_bucket_key(request)}{query.get('prefix', '')}"


def _bucket_key(request: HttpRequest) -> str:
    """For a request to a bucket itself."""
    return f"{key_of(request.url).rstrip('/')}/"


def is_changed(request: HttpRequest, uploads: Uploads) -> bool:
    """Whether the real service would answer this read without the run's own changes."""
    if (prefix := _listed_prefix(request)) is not None:
        return bool(uploads.under(prefix))
    return uploads.get(key_of(request.url)) is not None and _names_the_object(request)


def read(request: HttpRequest, uploads: Uploads) -> Reply:
    if (prefix := _listed_prefix(request)) is not None:
        return _listing(request, uploads.under(prefix))
    upload = uploads.get(key_of(request.url))
    if upload is None or upload.state is State.UNKNOWN:
        raise NeedsTheService
    return as_xml(NO_SUCH_KEY, 404) if upload.state is State.DELETED else content_of(upload, request)


def write(request: HttpRequest, body: Iterator[bytes], uploads: Uploads) -> Reply | None:
    """None if S3 has no such request."""
    key, query = key_of(request.url), request.query
    if "uploadId" in query:
        return _of_parts(request, body, uploads)
    if request.method == "POST" and "uploads" in query:
        upload_id = uuid.uuid4().hex
        uploads.parts_of(upload_id).put("start", headers=_kept_headers(request))
        return _result("InitiateMultipartUploadResult", f"<UploadId>{upload_id}</UploadId>")
    if request.method == "POST" and "delete" in query:
        names = _texts(b"".join(body), "Key")
        for name in names:
            uploads.put(_bucket_key(request) + name, state=State.DELETED)
        return _result("DeleteResult", "".join(f"<Deleted><Key>{escape(name)}</Key></Deleted>" for name in names))
    if request.method not in ("PUT", "DELETE"):
        return None
    is_s3 = any(name.startswith(("x-amz-", "amz-sdk-")) for name in request.headers)
    reply = Reply(204 if request.method == "DELETE" else 200, is_blank=not is_s3)
    if _names_the_object(request) and request.method == "DELETE":
        uploads.put(key, state=State.DELETED)
    elif _names_the_object(request) and "x-amz-copy-source" in request.headers:
        return _copied("CopyObjectResult", request, uploads, into=uploads, key=key)
    elif _names_the_object(request):
        reply.headers["ETag"] = uploads.put(key, body, _kept_headers(request)).etag
    return reply


def _of_parts(request: HttpRequest, body: Iterator[bytes], uploads: Uploads) -> Reply:
    parts, number = uploads.parts_of(request.query["uploadId"]), request.query.get("partNumber", "")
    if request.method == "PUT" and "x-amz-copy-source" in request.headers:
        return _copied("CopyPartResult", request, uploads, into=parts, key=number)
    if request.method == "PUT":
        return Reply(headers={"ETag": parts.put(number, body).etag})
    if request.method == "DELETE":
        parts.clear()
        return Reply(204)
    key, start = key_of(request.url), parts.get("start")
    chosen = [parts.get(number) for number in _texts(b"".join(body), "PartNumber")]
    files = [part.file for part in chosen if part and part.state is State.STORED]
    if len(files) == len(chosen):
        whole = uploads.put(key, (block for file in files for block in blocks_of(file)), start and start.headers)
    else:
        whole = uploads.put(key, state=State.UNKNOWN)
    parts.clear()
    return _result("CompleteMultipartUploadResult", f"<ETag>{whole.etag}</ETag>")


def _copied(result: str, request: HttpRequest, uploads: Uploads, *, into: Uploads, key: str) -> Reply:
    path = "/" + request.headers["x-amz-copy-source"].lstrip("/").partition("?")[0]
    is_amazon = AMAZON_HOST.fullmatch(urlsplit(request.url).hostname or "")
    source = uploads.get(f"s3{unquote(path)}" if is_amazon else key_of(urljoin(request.url, path)))
    if source and source.state is State.DELETED:
        return as_xml(NO_SUCH_KEY, 404)
    if source and source.state is State.STORED:
        ranged = request._replace(headers={"range": request.headers.get("x-amz-copy-source-range", "")})
        copy = into.put(key, content_of(source, ranged).blocks or (), source.headers)
    else:
        copy = into.put(key, state=State.UNKNOWN)
    return _result(result, f"<ETag>{copy.etag}</ETag><LastModified>{_timestamp(copy)}</LastModified>")


def _kept_headers(request: HttpRequest) -> dict[str, str]:
    return {name: value for name, value in request.headers.items() if KEPT_HEADERS.fullmatch(name)}


def _result(name: str, inner: str) -> Reply:
    return as_xml(f'<{name} xmlns="{NAMESPACE}">{inner}</{name}>')


def _texts(document: bytes, tag: str) -> list[str]:
    return [element.text or "" for element in ElementTree.fromstring(document).iterfind(f".//{{*}}{tag}")]


def _timestamp(upload: Upload) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(upload.time))


def _listing(request: HttpRequest, changes: list[Upload]) -> Reply:
    """The real page, without what the run has replaced or deleted. The last page gets what it has uploaded."""
    page, query = _real_listing(request), request.query
    is_encoded = page.findtext("{*}EncodingType") == "url"
    changed = {upload.key[len(_bucket_key(request)) :]: upload for upload in changes}

    def name_in(element: ElementTree.Element, tag: str) -> str:
        text = element.findtext(f"{{*}}{tag}", "")
        return unquote_plus(text) if is_encoded else text

    for element in page.findall("{*}Contents"):
        if name_in(element, "Key") in changed:
            page.remove(element)
    folders = {name_in(element, "Prefix") for element in page.findall("{*}CommonPrefixes")}
    is_last_page = page.findtext("{*}IsTruncated") != "true"
    for name, upload in changed.items():
        if not is_last_page or upload.state is State.DELETED:
            continue
        cut = name.find(query["delimiter"], len(query.get("prefix", ""))) if query.get("delimiter") else -1
        listed = name if cut < 0 else name[: cut + len(query["delimiter"])]
        text = escape(quote(listed) if is_encoded else listed)
        if cut < 0:
            facts = f"<LastModified>{_timestamp(upload)}</LastModified><ETag>{upload.etag}</ETag>"
            entry = f"<Key>{text}</Key>{facts}<Size>{upload.size}</Size><StorageClass>STANDARD</StorageClass>"
            page.append(ElementTree.fromstring(f"<Contents>{entry}</Contents>"))
        elif listed not in folders:
            folders.add(listed)
            page.append(ElementTree.fromstring(f"<CommonPrefixes><Prefix>{text}</Prefix></CommonPrefixes>"))
    page[:] = sorted(page, key=lambda element: name_in(element, "Key") or name_in(element, "Prefix"))
    if (count := page.find("{*}KeyCount")) is not None:
        count.text = str(len(page.findall("{*}Contents")) + len(folders))
    for element in page.iter():
        element.tag = element.tag.rpartition("}")[2]
    page.set("xmlns", NAMESPACE)
    return as_xml(ElementTree.tostring(page, encoding="unicode"))


def _real_listing(request: HttpRequest) -> ElementTree.Element:
    """The client has signed the request, so it goes out with the same headers."""
    headers = {**request.headers, "accept-encoding": "identity"}
    context = ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE"))
    try:
        asking = urllib.request.Request(request.url, headers=headers)
        with urllib.request.urlopen(asking, timeout=LISTING_SECONDS, context=context) as answer:
            return ElementTree.fromstring(answer.read())
    except (OSError, ElementTree.ParseError) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code == 404:  # the run has made the bucket too
            return ElementTree.fromstring("<ListBucketResult><KeyCount/></ListBucketResult>")
        raise NeedsTheService from error

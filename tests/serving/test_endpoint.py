"""SageMaker's inference contract, against a real server."""

import http.client
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_byoc import load_model
from lightning_byoc.recipes.digit_files import DigitFiles
from support import REPOSITORY, SAMPLE
from support.server import serving
from support.warm import byoc

pytestmark = pytest.mark.xdist_group("serving")
DIGITS = DigitFiles(SAMPLE).read("test")[:3]
ROWS = DIGITS.reshape(3, -1).tolist()
LINE = REPOSITORY / "tests/formats/1/model"


def saved(save):
    save(stream := io.BytesIO())
    return stream.getvalue()


def png(pixels):
    return saved(lambda stream: Image.fromarray(pixels).save(stream, "PNG"))


def npy(array):
    return saved(lambda stream: np.save(stream, array))


@pytest.fixture(scope="module")
def endpoint(autoencoder):
    with serving(autoencoder.model_dir) as endpoint:
        yield endpoint


def test_every_format_gives_what_task_predict_gives(job, autoencoder, endpoint):
    lines = (
        job({"task": "predict"}, 1, {"model": autoencoder.model_dir, "test": SAMPLE}).succeed().predictions
    )
    expected = [
        {name: pytest.approx(line[name], abs=1e-5) for name in ("code", "error")} for line in lines[:3]
    ]
    assert endpoint.predict(ROWS) == expected
    assert endpoint.predict((DIGITS / 255).tolist()) == expected
    assert endpoint.predict("\n".join(map(json.dumps, ROWS)).encode(), "application/jsonlines") == expected
    assert endpoint.predict("\r\n".join(str(row)[1:-1] for row in ROWS).encode(), "text/csv") == expected
    assert endpoint.predict(npy(DIGITS), "application/x-npy") == expected
    assert endpoint.predict(npy(DIGITS[0]), "application/x-npy") == expected[:1]
    assert endpoint.predict(png(DIGITS[0]), "image/png") == expected[:1]
    answer = endpoint.invoke("\n".join(map(json.dumps, ROWS)).encode(), "application/jsonlines", "*/*")[1]
    assert list(map(json.loads, answer.splitlines())) == expected
    assert np.loadtxt(io.BytesIO(endpoint.invoke(ROWS, accept="text/csv")[1]), delimiter=",").shape == (3, 4)


def test_execution_parameters(endpoint):
    assert json.loads(endpoint.call("/execution-parameters")[1]) == {
        "MaxConcurrentTransforms": 1,
        "BatchStrategy": "MULTI_RECORD",
        "MaxPayloadInMB": 6,
    }


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        ((b"<a/>", "text/xml"), 415, "'text/xml'"),
        ((ROWS, "application/json", "text/html"), 406, "'text/html'"),
        ((b'{"instances": [',), 400, "Expecting value"),
        ((b"[" * 100000,), 400, "cannot be read"),
        ((b"[1, 2]",), 400, '{"instances"'),
        (([],), 400, "no instances"),
        (([ROWS[0], [1, 2]],), 400, "instance 1 is not 784 numbers"),
        (([ROWS[0], ROWS[0], [256] * 784],), 400, "instance 2 must hold pixel values"),
        (([[None] * 784],), 400, "pixel values from 0 to 255"),
        ((b"\xff\xfe", "text/csv"), 400, "utf-8"),
        ((b"[1]\n{", "application/jsonlines"), 400, "line 2 is not JSON"),
        ((png(DIGITS[0])[:60], "image/png"), 400, "truncated"),
        ((png(np.zeros((30, 40), np.uint8)), "image/png"), 400, "40x30"),
        (
            (saved(lambda it: Image.new("1", (10000, 9000)).save(it, "PNG")), "image/png"),
            400,
            "exceeds limit",
        ),
        ((npy(np.array([{}])), "application/x-npy"), 400, "allow_pickle"),
        ((npy(DIGITS)[:-9], "application/x-npy"), 400, "cannot be read"),
    ],
    ids=range(16),
)
def test_a_bad_request_is_told_why_and_the_server_stays_up(endpoint, request_, status, words):
    got, body = endpoint.invoke(*request_)
    assert got == status and words in json.loads(body)["error"]
    assert endpoint.predict(ROWS)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_is_refused(endpoint, chunked):
    connection, body = http.client.HTTPConnection("127.0.0.1", endpoint.port), b" " * (6 * 2**20 + 1)
    connection.request(
        "POST", "/invocations", iter([body]) if chunked else body, {"Content-Type": "text/csv"}
    )
    response = connection.getresponse()
    assert response.status == 413 and b"limit of 6 MB" in response.read()
    # Most clients close the connection after one request.
    assert endpoint.invoke(body + body)[0] == 413


def test_concurrent_clients_each_get_their_own_answer(endpoint):
    alone = [endpoint.predict([row]) for row in ROWS]
    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(lambda row: endpoint.predict([row]), ROWS * 30)) == alone * 30


def test_a_users_model_is_served_through_forward_and_finishes_its_request_on_sigterm():
    expected = [pytest.approx(row) for row in load_model(LINE)(torch.eye(4)[:2]).tolist()]
    with serving(LINE) as endpoint:
        assert endpoint.predict([[1, 0, 0, 0], [0, 1, 0, 0]]) == expected
        assert endpoint.predict([{"points": [1, 0, 0, 0]}]) == expected[:1]
        assert endpoint.predict(b"1,0,0,0\n0,1.0,0,0", "text/csv") == expected
        for instances, words in [([[1, 2]], b"shapes cannot be multiplied"), (["a"], b"finite numbers")]:
            status, body = endpoint.invoke(instances)
            assert status == 400 and words in body

        def slowly():
            yield b"1,0,"
            time.sleep(0.5)
            endpoint.process.terminate()
            time.sleep(0.5)
            yield b"0,0"

        connection = http.client.HTTPConnection("127.0.0.1", endpoint.port)
        connection.request("POST", "/invocations", slowly(), {"Content-Type": "text/csv"})
        assert json.load(connection.getresponse())["predictions"] == expected[:1]
        endpoint.process.join()
        assert endpoint.process.exitcode == 0


def test_a_folder_with_no_model_fails_before_it_listens(tmp_path):
    assert "holds no exported model" in byoc("serve", "--model", tmp_path, status=1).stderr

import functools
import hashlib
import http.server
import io
import tarfile
import threading

import numpy as np
import pytest

from fedapp.engines.simulated import load_tables
from fedapp.errors import FedappError
from fedapp.tables import datasets
from tests.helpers import run, settings_of


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A folder that stands in for the publisher, served on loopback."""
    (served := tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{listener.server_port}/"
        monkeypatch.setattr(datasets, "ORIGINS", dict.fromkeys(datasets.ORIGINS, url))
        monkeypatch.setenv("FEDAPP_DATA", str(tmp_path / "cache"))
        yield served
        listener.shutdown()


def test_a_download_is_checked_and_kept(server, monkeypatch):
    (server / "adult.data").write_bytes(b"rows")
    with pytest.raises(FedappError, match="checksum is wrong"):
        datasets.fetch("adult", "adult.data")
    monkeypatch.setitem(datasets.SHA256, "adult.data", hashlib.sha256(b"rows").hexdigest())
    assert datasets.fetch("adult", "adult.data").read_bytes() == b"rows"
    (server / "adult.data").unlink()
    assert datasets.fetch("adult", "adult.data").read_bytes() == b"rows"


def test_absent_purchase_rows_are_not_replaced(server):
    with pytest.raises(FedappError, match=r"dataset_purchase\.tgz is not at hand.*FEDAPP_DATA"):
        load_tables(settings_of(data="purchase-10"))


@pytest.mark.slow
def test_purchase_classes_are_clusters_of_the_rows(server):
    rng = np.random.default_rng(0)
    taste = rng.integers(0, 2, 300)
    baskets = rng.random((300, 600)) < rng.random((2, 600))[taste]
    text = io.BytesIO()
    np.savetxt(text, np.c_[rng.integers(1, 101, 300), baskets], "%d", ",")
    with tarfile.open(server / "dataset_purchase.tgz", "w:gz") as archive:
        member = tarfile.TarInfo("dataset_purchase")
        member.size = text.tell()
        archive.addfile(member, io.BytesIO(text.getvalue()))

    (two,), (many,) = (load_tables(settings_of(data=f"purchase-{n}")).values() for n in (2, 100))

    np.testing.assert_array_equal(two.numbers.T, baskets)
    assert (two.labels.codes == taste).mean() in (0, 1)
    assert len(many.labels.categories) == 100


@pytest.mark.parametrize(
    ("name", "rows", "test_rows", "columns", "widths"),
    [
        ("adult", 45_000, 3842, 14, (64, 1)),
        ("breast-cancer", 400, 283, 9, (9, 1)),
        ("location", 4000, 1010, 446, (128, 30)),
        ("heart", 735, 185, 13, (128, 2)),
        ("purchase-synthetic-20", 30_000, 2000, 600, (128, 20)),
    ],
)
@pytest.mark.slow
def test_named_tasks_have_the_papers_shape(public_data, name, rows, test_rows, columns, widths):
    finished = run(data=name, cycles=1)
    assert sum(summary.rows for summary in finished.summaries.values()) == rows
    assert finished.scores()["federated"].tally.rows == test_rows
    assert len(finished.schema.kinds) == columns
    assert (*finished.plan.network.hidden, finished.blend.learners[0].architecture.units) == widths

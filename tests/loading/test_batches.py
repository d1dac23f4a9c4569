import copy
import pickle
import threading

import pytest
import torch
from reference import PAD, all_rows, corpus_of, joined, numpy_loader, random_documents, ranks, rows_by_step
from torch.utils.data import DataLoader, IterableDataset

import tokenloom as tl

DOCUMENTS = random_documents(0, 40)
CORPUS = corpus_of(DOCUMENTS)
LAYOUTS = {
    "chunks": tl.Chunks(CORPUS, 8),
    "shifted": tl.Chunks(CORPUS.select(range(39, 5, -1)), 8, shift=True, isolate=True),
    "packed": tl.Packed(CORPUS, 8, overflow="split"),
    "padded": tl.Padded(CORPUS, side="left"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_tensors_are_fresh_int64_and_equal_the_arrays(name):
    kept, expected = [], all_rows(numpy_loader(LAYOUTS[name], 3))
    for batch in tl.Loader(LAYOUTS[name], 3):
        kept.append(batch)
        tensors = [value for key, value in batch.items() if key != "use_cache"]
        assert all(tensor.dtype == torch.int64 and tensor.is_contiguous() for tensor in tensors)
        assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)
    assert all_rows(kept) == expected
    for batch in kept:
        batch["input_ids"].zero_()
    assert all_rows(tl.Loader(LAYOUTS[name], 3)) == expected


def test_time_can_come_first():
    usual, turned = (next(iter(tl.Loader(LAYOUTS["chunks"], 3, batch_first=first))) for first in (True, False))
    assert torch.equal(turned["labels"], usual["labels"].T)
    assert turned["labels"].is_contiguous()


def test_attributes_survive_transforms_moves_and_copies():
    transforms = [lambda batch: {**batch, "weights": torch.ones(2)}, lambda batch: batch.to(torch.float16)]
    batch, plain = (tl.Loader(LAYOUTS["packed"], 2, transform=steps).batch_at(3) for steps in (transforms, None))
    assert (batch["weights"].dtype, batch["input_ids"].dtype) == (torch.float16, torch.int64)
    for other in (batch.to("cpu"), batch.copy(), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
        assert (other.step, other.loss_divisor, other.spans) == (3, plain.loss_divisor, plain.spans)
    assert tl.Loader(LAYOUTS["packed"], 2, device="meta").batch_at(3)["labels"].is_meta


def test_a_failed_transform_leaves_the_position_at_the_last_batch_delivered():
    loader = tl.Loader(LAYOUTS["chunks"], 2, transform=lambda batch: batch if batch.step != 3 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(loader)
    assert loader.state_dict()["rows"] == 6


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("settings", [{"batch_size": 2, "global_batch_size": 12}, {"max_tokens": 30}])
def test_explain_and_find_agree_with_the_batches(name, settings):
    loaders = ranks(LAYOUTS[name], 3, **settings)
    for loader in loaders:
        loader.set_epoch(1)
    found = {document: loaders[0].find(document) for document in range(40)}
    expected = {document: [] for document in range(40)}
    for step, rows in rows_by_step(loaders).items():
        spans, rebuilt = loaders[1].explain(step, all_ranks=True), [[PAD] * len(row["input_ids"]) for row in rows]
        for span in spans:
            tokens = DOCUMENTS[span.document][span.start : span.start + span.length]
            rebuilt[span.row][span.column : span.column + span.length] = tokens
        assert rebuilt == [row["input_ids"] for row in rows]
        assert [span.document for span in loaders[1].explain(step)] == [s.document for s in spans if s.rank == 1]
        for document in {span.document for span in spans}:
            expected[document].append(step)
    assert found == expected


def test_find_lists_every_repeat_of_a_small_source():
    mix = tl.Mix({"big": LAYOUTS["chunks"], "small": tl.Chunks(CORPUS.select([3, 9]), 8)}, {"big": 1, "small": 1})
    loader = numpy_loader(mix, 2)
    loader.set_epoch(2)
    found = loader.find(9, source="small")
    holding = [b.step for b in loader if any((span.source, span.document) == ("small", 9) for span in b.spans)]
    assert found == holding
    assert len(found) > 3


def test_target_bytes_count_scored_text(tmp_path):
    corpus = tl.prepare(["héllo", "wörld!"], tmp_path / "c", tokenizer="bytes")
    batch = next(iter(numpy_loader(tl.Packed(corpus, 32), 1)))
    assert (batch.num_targets, batch.num_target_bytes) == (13, 11)


def test_rows_work_in_a_dataloader_with_workers():
    rows = tl.Rows(LAYOUTS["packed"])
    expected = all_rows(numpy_loader(LAYOUTS["packed"], 5, shuffle=False))
    batches = DataLoader(pickle.loads(pickle.dumps(rows)), batch_size=4, num_workers=2)
    assert joined(batch["labels"].tolist() for batch in batches) == [row["labels"] for row in expected]
    assert [{key: array.tolist() for key, array in row.items()} for row in rows] == expected


class Wrapped(IterableDataset):
    def __iter__(self):
        return iter(tl.Loader(LAYOUTS["chunks"], 2))


def test_a_loader_refuses_to_be_repeated_by_workers():
    with pytest.raises(tl.ConfigError, match="repeat its rows"):
        list(DataLoader(Wrapped(), batch_size=None, num_workers=2))


def test_breaking_out_of_a_loop_leaves_no_thread():
    before = set(threading.enumerate())
    for batch in tl.Loader(LAYOUTS["chunks"], 1):
        if batch.step == 20:
            break
    assert set(threading.enumerate()) <= before


def test_a_dataloader_around_a_loader_says_what_to_use():
    with pytest.raises(TypeError, match="Rows"):
        list(DataLoader(tl.Loader(LAYOUTS["chunks"], 2), batch_size=None))

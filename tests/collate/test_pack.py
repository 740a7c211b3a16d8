"""`collate.pack`."""

import pickle

import numpy as np
import pytest
import torch

from headrace import DataLoader
from headrace.collate import pack, pad
from support import assert_same

T = torch.tensor
ROWS = [[5, 6, 7], [], [8], [9, 10, 11, 12]]


@pytest.mark.parametrize("convert", [list, T, lambda row: np.array(row, np.uint16)])
@pytest.mark.parametrize("labelled", [False, True])
def test_the_batch_is_that_of_transformers_own_collator(convert, labelled):
    from transformers import DataCollatorWithFlattening

    samples = [{"input_ids": convert(row), "attention_mask": [1] * len(row)} for row in ROWS]
    if labelled:
        samples = [{**s, "labels": [-n for n in row]} for s, row in zip(samples, ROWS, strict=True)]
    # Older releases of transformers give an empty sample a label too many.
    filled = [sample for sample in samples if len(sample["input_ids"])]
    expected = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(filled)
    assert_same(pickle.loads(pickle.dumps(pack()))(samples), expected)
    if not labelled:
        assert_same(pack()([convert(row) for row in ROWS]), expected)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_models_loss_equals_that_of_the_padded_batch(attention):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=50,
        num_hidden_layers=2,
        initializer_range=0.5,
        use_cache=False,
        attn_implementation=attention,
        **sizes,
    )
    model = LlamaForCausalLM(config)
    rows = [torch.randint(50, (length,)) for length in (9, 2, 14, 5)]
    samples = [{"input_ids": row, "labels": row} for row in rows]
    padded = pad({"input_ids": 0, "labels": -100}, mask={"input_ids": "attention_mask"})(samples)
    packed = pack()(samples)
    expected = model(**padded).loss
    torch.testing.assert_close(model(**packed).loss, expected)
    # The same tokens as one document give another loss, so the boundaries matter to this model.
    assert abs(model(packed["input_ids"], labels=packed["labels"]).loss - expected) > 0.01


def test_samples_may_hold_several_documents_and_other_fields():
    first = {"input_ids": T([1, 2, 3]), "position_ids": [0, 1, 0], "weight": [0.5, 1, 1], "id": 7}
    second = {"input_ids": T([4, 5]), "position_ids": [0, 1], "weight": [2, 2], "id": 8}
    loader = DataLoader([first, second], 2, collate_fn=pack(ignore_index=-1), num_workers=1)
    bounds = T([0, 2, 3, 5], dtype=torch.int32)
    expected = {
        "input_ids": T([[1, 2, 3, 4, 5]]),
        "labels": T([[-1, 2, -1, -1, 5]]),
        "position_ids": T([[0, 1, 0, 0, 1]]),
        "weight": T([[0.5, 1, 1, 2, 2]], dtype=torch.float64),
        "id": T([7, 8]),
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds),
        **dict.fromkeys(("max_length_q", "max_length_k"), 2),
    }
    assert_same(list(loader), [expected])


def test_the_samples_labels_are_not_changed():
    row = T([1, 2])
    pack()([{"input_ids": row, "labels": row}])
    assert row.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "no samples"),
        ([{"ids": [1]}], r"needs the key 'input_ids', but the samples have \['ids'\]"),
        ([[1, 2.5]], "float64 of shape"),
        ([torch.ones(1, 2, dtype=torch.int64)], r"shape \(1, 2\)"),
        (["text"], "it is a str"),
        ([{"input_ids": [1, 2], "labels": [1]}], "length 1 beside 2 tokens"),
        ([{"input_ids": [1, 2], "labels": 1}], "labels: it is a int"),
        ([{"input_ids": [1, 2], "box": [1.0]}], r"sample\['box'\]: it has length 1"),
        ([{"input_ids": [1, 0], "attention_mask": [1, 0]}], "a sample is padded"),
        ([{"input_ids": [1]}, {"input_ids": [1], "labels": [1]}], "another is a dict with keys"),
    ],
)
def test_bad_samples(samples, message):
    with pytest.raises(ValueError, match=message):
        pack()(samples)

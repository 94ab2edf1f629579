"""Inductor's disk cache cannot see inside our operators, so its keys name the library's build."""

from concurrent.futures import ThreadPoolExecutor

import torch

from torch_postops._extension import BUILD


def tag():
    return torch.compiler.config.cache_key_tag


def test_on_every_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(tag).result() == tag()
    assert BUILD.digest in tag()


def test_beside_a_tag_that_the_user_sets_later():
    before = tag()
    with torch.compiler.config.patch(cache_key_tag="mine"):
        assert tag().startswith("mine")
        assert BUILD.digest in tag()
        torch.compiler.config.cache_key_tag += "-too"
        assert tag().count(BUILD.digest) == 1
    assert tag() == before

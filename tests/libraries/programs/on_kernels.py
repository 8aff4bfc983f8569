import torch
import triton
import triton.language as tl
from peaks import for_each, measured
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

CONFIGS = [triton.Config({"BLOCK": 512}), triton.Config({"BLOCK": 2048})]


def adding(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < count) + tl.load(target + at, at < count), at < count)


@for_each(
    "triton",
    plain={"tune": lambda kernel: kernel, "BLOCK": 512},
    autotuned={"tune": triton.autotune(CONFIGS, ["count"])},
    restoring={"tune": triton.autotune(CONFIGS, ["count"], restore_value=["target"])},
)
def _(tune, **constants):
    kernel = tune(triton.jit(adding))
    for count in (2**25, 2**25, 2**26):
        pair = torch.ones(count, device="cuda"), torch.ones(count, device="cuda")
        kernel[lambda meta, count=count: (count // meta["BLOCK"],)](*pair, count, **constants)
        del pair


@for_each("flex", eager={"attend": flex_attention}, compiled={"attend": torch.compile(flex_attention)})
def _(attend):
    mask = create_block_mask(lambda batch, head, query, key: query >= key, None, None, 1024, 1024)
    query, key, value = (
        torch.ones(4, n, 1024, 64, device="cuda", dtype=torch.half, requires_grad=True) for n in (8, 2, 2)
    )
    attend(query, key, value, block_mask=mask, enable_gqa=True).sum().backward()


@measured
def condition():
    source = torch.ones(2048, 2048, device="cuda")
    torch.cond(source.sum() > 0, lambda x: x.repeat(4, 1).sum(0), lambda x: x.sum(0), (source,))


@measured
def loop():
    start = torch.tensor(0, device="cuda"), torch.ones(2048, 2048, device="cuda")
    torch.while_loop(lambda turn, x: turn < 3, lambda turn, x: (turn + 1, x.sin()), start)


@measured
def gradients_of_each_sample():
    weight, samples = torch.ones(512, 512, device="cuda"), torch.ones(64, 512, device="cuda")
    torch.vmap(torch.func.grad(lambda w, x: (x @ w).square().sum()), in_dims=(None, 0))(weight, samples)


def adjacency():
    edges = torch.arange(2_000_000)
    indices = torch.stack([edges % 50_000, edges * 7 % 49_999])
    return torch.sparse_coo_tensor(indices, torch.ones(len(edges)), (50_000, 50_000))


@for_each(
    "sparse_product",
    unsorted={"prepare": lambda matrix: matrix.cuda()},
    coalesced={"prepare": lambda matrix: matrix.cuda().coalesce()},
    by_rows={"prepare": lambda matrix: matrix.to_sparse_csr().cuda()},
)
def _(prepare):
    features = torch.ones(50_000, 256, device="cuda", requires_grad=True)
    torch.sparse.mm(prepare(adjacency()), features).square().sum().backward()


@for_each(
    "sparse",
    to_rows={"use": lambda matrix: matrix.to_sparse_csr()},
    summed={"use": lambda matrix: torch.sparse.sum(matrix, 1).to_dense()},
    softmax={"use": lambda matrix: torch.sparse.softmax(matrix, 1)},
    added={"use": lambda matrix: 2 * matrix + matrix.t()},
)
def _(use):
    use(adjacency().cuda())


@measured
def sparse_from_dense():
    torch.ones(2048, 2048, device="cuda").to_sparse().to_dense()

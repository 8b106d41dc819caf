"""The layers against PyG's own."""

import copy
import pickle
import runpy
import sys

import pytest
import torch

from tests.ops.harness import targets, traced
from tests.ops.sparse_cases import with_hubs
from warploom import InputError, SparseMask
from warploom.ops.sparse_attention import passes

geometric = pytest.importorskip("torch_geometric")
pyg = pytest.importorskip("warploom.integrations.pyg")
TransformerConv, GATConv, GATv2Conv = LAYERS = pyg.TransformerConv, pyg.GATConv, pyg.GATv2Conv
each_layer = pytest.mark.parametrize("kind", LAYERS)


def theirs_of(kind):
    return getattr(geometric.nn, kind.__name__)


for _kind in LAYERS:
    theirs_of(_kind)(1, 1)  # PyG now generates its layer's methods, which a subclass must not inherit.

_ADDITIVE = {
    "plain": {"dropout": 0.5},
    "averaged": {"concat": False, "bias": False, "negative_slope": 0.05},
    "residual": {"residual": True, "add_self_loops": False},
    "edge_means": {"edge_dim": 3},
    "edge_maxima": {"edge_dim": 3, "fill_value": "max"},
    "edge_constant": {"edge_dim": 1, "fill_value": 0.5},
    "edge_tensor": {"edge_dim": 3, "fill_value": torch.tensor([1.0, 0.0, -2.0])},
}
OPTIONS = {
    TransformerConv: {
        "plain": {"aggr": "sum", "dropout": 0.5},
        "averaged": {"concat": False, "bias": False},
        "gated": {"beta": True},
        "averaged_gated": {"concat": False, "beta": True},
        "no_root": {"root_weight": False, "beta": True},
        "edges": {"edge_dim": 3},
    },
    GATConv: _ADDITIVE,
    GATv2Conv: _ADDITIVE | {"shared": {"share_weights": True}},
}
CASES = [pytest.param(kind, x, id=f"{kind.__name__}-{name}") for kind in LAYERS for name, x in OPTIONS[kind].items()]


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, call = [], pyg.graph_attention
    monkeypatch.setattr(pyg, "graph_attention", lambda *a, **k: calls.append((a, k)) or call(*a, **k))
    return calls


@pytest.fixture
def graph(device):
    """Features and edges."""
    return torch.randn(9, 7, device=device), torch.randint(9, (2, 20), device=device)


def assert_agree(use, device, kind=TransformerConv):
    """`use(make)` gives the same if `make` makes our layers as if it makes PyG's."""
    def result(kind):
        def make(*args, base=lambda kind: kind, **options):
            return base(kind)(*args or (7, 8), **options).to(device)

        torch.manual_seed(1)
        return use(make)

    torch.testing.assert_close(result(kind), result(theirs_of(kind)))


def outcome(layer, features, edge_index, edge_attr, upstream):
    """The result, and the gradients of the features and of each parameter that has one."""
    like = next(layer.parameters())
    *features, edge_attr = [x if x is None else x.to(like).detach().requires_grad_() for x in (*features, edge_attr)]
    out = layer(features[0] if len(features) == 1 else tuple(features), edge_index.to(like.device), edge_attr)
    out.backward(upstream[:, :out.shape[1]].to(like))
    leaves = dict(layer.named_parameters()) | dict(enumerate([*features, edge_attr]))
    gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf is not None and leaf.grad is not None}
    return {name: x.detach().cpu().float() for name, x in (gradients | {"out": out}).items()}


@pytest.mark.parametrize("is_bipartite", [False, True])
@pytest.mark.parametrize(("kind", "options"), CASES)
def test_has_the_state_results_and_gradients_of_pyg(kind, options, is_bipartite, device, kernel_calls):
    """The graph has self-loops, repeated edges, isolated nodes and hubs. PyG computes in float64."""
    sizes = (7, 7 if "share_weights" in options else 5) if is_bipartite else 7
    theirs, ours = (each(sizes, 8, heads=2, **options).eval() for each in (theirs_of(kind), kind))
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert repr(ours) == repr(theirs)
    features = [torch.randn(40, 7), *([torch.randn(23, sizes[1])] if is_bipartite else [])]
    edge_index = torch.cat([with_hubs(len(features[-1]), 40, 50, 35).index, torch.tensor([[3, 3, 9]] * 2)], 1)
    edge_attr = torch.randn(123, options["edge_dim"]).squeeze(1) if "edge_dim" in options else None
    arguments = (features, edge_index, edge_attr, torch.randn(len(features[-1]), 16) / 4)
    actual, expected = outcome(ours.to(device), *arguments), outcome(theirs.double(), *arguments)
    torch.testing.assert_close(actual, expected)
    assert len(kernel_calls) == 1


@pytest.fixture
def projections(monkeypatch):
    """What each call got, where Triton's kernels run: on a GPU, or else in the interpreter."""
    found, project = [], pyg.project
    monkeypatch.setattr(pyg, "project", lambda *a: found.append(project(*a)) or found[-1])
    return found


@targets(torch.float32, backends=("portable",))
@pytest.mark.parametrize(("kind", "options"), [case for case in CASES if "fill_value" not in case.values[1]])
def test_own_projections_give_pyg_s_results_and_gradients(kind, options, target, projections):
    """The features are a slice. A residual layer has a projection for each end."""
    sizes = (7, 7) if "residual" in options else 7
    theirs, ours = (each(sizes, 8, heads=2, **options).eval() for each in (theirs_of(kind), kind))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ours.load_state_dict(theirs.state_dict())
    edge_attr = torch.randn(100, 3) if "edge_dim" in options else None
    arguments = ([target.randn(14, 9)[:, 2:]], with_hubs(14, 14, 20, 40).index, edge_attr, torch.randn(14, 16) / 4)
    actual = target(outcome, ours.to(target.device), *arguments)
    torch.testing.assert_close(actual, outcome(theirs.double(), *arguments))
    assert projections[0] is not None


@targets(torch.float32, backends=("portable",))
@each_layer
def test_own_projections_in_other_uses(kind, target, projections):
    """Features without a gradient, a result changed in place, a loss on a gradient, inference, and a hook."""
    x, edge_index = target.randn(9, 7), torch.randint(9, (2, 20), device=target.device)

    def use(make):
        layer, leaf = make(), x.clone().requires_grad_()
        layer(x, edge_index).relu_().sum().backward()
        torch.autograd.grad(layer(leaf, edge_index).sum(), leaf, create_graph=True)[0].square().mean().backward()
        with torch.inference_mode():
            plain = layer(x, edge_index)
            next(each for each in layer.children() if hasattr(each, "weight")).register_forward_hook(lambda *a: -a[2])
            return plain, layer(x, edge_index), leaf.grad, [each.grad for each in layer.parameters()]

    target(assert_agree, use, target.device, kind)
    assert [each is not None for each in projections] == [True] * 3


@targets(torch.float32, backends=("portable",))
@pytest.mark.parametrize("features", [130, 144], ids=["ragged", "aligned"])
def test_projections_of_several_tiles_and_runs(target, features):
    from warploom.ops.sparse_attention.triton import linears

    x, weights = target.randn(150, features), tuple(target.randn(80, features) / 12 for _ in range(2))
    biases, grads = tuple(target.randn(80) for _ in weights), tuple(target.randn(150, 2, 40) / 8 for _ in weights)
    leaves = [each.double().requires_grad_() for each in (x, *weights, *biases)]
    outs = [torch.nn.functional.linear(leaves[0], *leaves[at::2]).view(150, 2, 40) for at in (1, 2)]
    x_grad, others = linears.differentiate(x, weights, grads, None, grads, True)
    actual = [*linears.project(x, weights, biases, 2), x_grad, *others]
    expected = [*outs, *torch.autograd.grad(outs, leaves, [each.double() for each in grads])]
    torch.testing.assert_close(actual, [each.float() for each in expected])


@pytest.mark.gpu
@each_layer
def test_own_projections_at_a_real_size(kind, projections):
    """An error is measured against its tensor's size, as sums over many nodes need."""
    theirs, ours = (each(128, 32, heads=4).cuda() for each in (theirs_of(kind), kind))
    ours.load_state_dict(theirs.state_dict())
    arguments = ([torch.randn(2708, 128)], with_hubs(2708, 2708, 10_000, 200).index, None, torch.randn(2708, 128))
    actual, expected = outcome(ours, *arguments), outcome(theirs.double(), *arguments)
    assert projections[0] is not None
    for name, wanted in expected.items():  # Rounding moves a few of LeakyReLU's arguments across 0.
        assert (actual[name] - wanted).norm() <= 1e-3 * (1 + wanted.norm()), name


@pytest.mark.gpu
@each_layer
@pytest.mark.parametrize("is_mask", [False, True])
def test_a_planned_step_follows_its_edges_and_gives_the_same_bits(kind, is_mask, replays, monkeypatch):
    """Two graphs of one size take turns, and both forward passes come before the backward ones."""
    layer, x = kind(7, 8, heads=2).cuda(), torch.randn(70, 7, device="cuda", requires_grad=True)
    graphs = [with_hubs(70, 70, 280, 700).index.cuda() for _ in range(2)]
    graphs = [SparseMask.from_edge_index(each, 70) for each in graphs] if is_mask else graphs

    def steps():
        outs = [layer(x, edges) for edges in graphs]
        with torch.no_grad():
            inferred = [layer(x, edges) for edges in graphs]
        return outs, inferred, [torch.autograd.grad(out.sin().sum(), [x, *layer.parameters()]) for out in outs]

    passes._plans_by_size.cache_clear()
    expected = steps()
    monkeypatch.setattr(passes, "CALLS_BEFORE_PLANS", 0)
    for _ in range(4):
        replays.clear()
        torch.testing.assert_close(steps(), expected, rtol=0, atol=0)
    assert len(replays) == 6


@each_layer
def test_sizes_may_come_from_a_call_or_from_a_state_dict(kind, kernel_calls):
    arguments = torch.randn(9, 7), torch.randint(9, (2, 20)), torch.randn(20, 3)
    theirs, ours = theirs_of(kind)(-1, 8, edge_dim=-1), kind(-1, 8, edge_dim=-1)
    expected = theirs(*arguments)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(*arguments), expected)
    kernel_calls.clear()
    assert kind((-1, -1), 8, edge_dim=-1)(*arguments).shape == (9, 8)
    assert len(kernel_calls) == 1


@pytest.mark.parametrize("size", [None, (9, 12)])
def test_gat_without_features_for_the_targets(size, graph, device, kernel_calls):
    def use(make):
        layer = make(heads=2, residual=True)
        out = layer((graph[0], None), graph[1], size=size)
        out.square().sum().backward()
        return out, [each.grad for each in layer.parameters()]

    assert_agree(use, device, GATConv)
    assert len(kernel_calls) == 1


@each_layer
@pytest.mark.parametrize("is_mask", [False, True])
def test_attention_weights_and_a_loss_on_them(kind, is_mask, graph, device, kernel_calls):
    (x, edge_index), edge_attr = graph, torch.randn(20, 3, device=device)

    def use(make):
        layer = make(heads=2, edge_dim=3)
        edges = as_edges(edge_index, layer) if is_mask else edge_index
        out, (returned, weights) = layer(x, edges, edge_attr, return_attention_weights=True)
        (out.sum() + weights.square().sum()).backward()
        unasked = layer(x, edges, edge_attr, return_attention_weights=False)
        return out, returned, weights, unasked, [each.grad for each in layer.parameters()]

    assert_agree(use, device, kind)
    assert len(kernel_calls) == 2


def test_gat_s_weights_are_those_after_dropout(graph, device):
    layer = GATConv(7, 8, heads=2, dropout=0.5).to(device)
    out, ((sources, targets), weights) = layer(*graph, return_attention_weights=True)
    messages = layer.lin(graph[0]).view(9, 2, 8)[sources] * weights[..., None]
    torch.testing.assert_close(out, geometric.utils.scatter(messages, targets, 0, 9).flatten(1))
    assert 0 < weights.count_nonzero() < weights.numel()


@each_layer
def test_every_form_of_the_edges_gives_the_same(kind):
    layer, x, edge_index = kind(7, 8, edge_dim=3), torch.randn(9, 7), torch.randint(9, (2, 20))
    edge_attr = torch.randn(20, 3)
    expected = layer(x, edge_index, edge_attr)
    for edges in (SparseMask.from_edge_index(edge_index, 9), geometric.EdgeIndex(edge_index), edge_index.int(),
                  edge_index.T.contiguous().T):
        assert torch.equal(layer(x, edges, edge_attr), expected)
    with torch.inference_mode():
        assert torch.equal(layer(x, edge_index.clone(), edge_attr), expected)


def test_dropout_acts_while_training_and_reset_draws_new_weights():
    layer = TransformerConv(7, 8, dropout=0.5)
    x, edge_index = torch.randn(9, 7), torch.randint(9, (2, 20))
    assert not torch.equal(layer(x, edge_index), layer(x, edge_index))
    before = layer.eval()(x, edge_index)
    layer.reset_parameters()
    assert not torch.equal(layer(x, edge_index), before)


@each_layer
def test_a_result_may_change_in_place(kind, graph, device):
    def use(make):
        layer = make(heads=2, bias=False, **{"root_weight": False} if kind is TransformerConv else {})
        layer(*graph).relu_().sum().backward()
        return [each.grad for each in layer.parameters()]

    assert_agree(use, device, kind)


@each_layer
def test_nothing_of_edges_times_width_is_kept(kind):
    layer, saved = kind(7, 16, heads=2, edge_dim=3, dropout=0.1), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        layer(torch.randn(9, 7), torch.randint(9, (2, 500)), torch.randn(500, 3))
    assert max(saved) == (500 + 9 * (kind is not TransformerConv)) * 3


@each_layer
def test_batches_from_a_loader(kind, device, kernel_calls):
    graphs = [
        geometric.data.Data(torch.randn(n, 7), torch.randint(n, (2, 3 * n - 3)), torch.randn(3 * n - 3, 3))
        for n in (5, 1, 20, 7, 2)
    ]

    def use(make):
        layer, losses = make(heads=2, edge_dim=3), []
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        for batch in geometric.loader.DataLoader(graphs, batch_size=2):
            batch = batch.to(device)
            losses.append(layer(batch.x, batch.edge_index, batch.edge_attr).square().mean())
            losses[-1].backward()
            optimizer.step()
        return losses, layer.state_dict()

    assert_agree(use, device, kind)
    assert len(kernel_calls) == 3


WRITES = {
    "in_place": lambda edges: edges[0].fill_(3),
    "through_data": lambda edges: edges.data[0].fill_(3),
    "through_numpy": lambda edges: edges.numpy()[0].fill(3),
    "new_data": lambda edges: setattr(edges, "data", edges[:, :5].clone()),
}


@pytest.mark.parametrize("write", WRITES)
def test_follows_edges_that_are_written(write, graph, device):
    if (write, device) == ("through_numpy", "cuda"):
        pytest.skip("NumPy cannot see a GPU's memory")

    def use(make):
        layer, x, edge_index = make(), graph[0], graph[1].clone()
        before = layer(x, edge_index)
        WRITES[write](edge_index)
        return before, layer(x, edge_index)

    assert_agree(use, device)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@each_layer
def test_a_step_never_waits_and_a_cuda_graph_follows_its_edges(kind, graph, kernel_calls, no_waiting):
    layer, (x, edge_index), edge_attr = kind(7, 8, heads=2, edge_dim=3).cuda(), graph, torch.randn(20, 3, device="cuda")
    layer(x, edge_index, edge_attr).sum().backward()  # Compiles.
    with no_waiting():
        mask, captured = SparseMask.from_edge_index(edge_index, 9, wait=False), torch.cuda.CUDAGraph()
        for edges in (edge_index, mask):
            layer(x, edges, edge_attr).sum().backward()
    before = layer.requires_grad_(False)(x, edge_index, edge_attr)
    with torch.cuda.graph(captured):
        outs = layer(x, mask, edge_attr), layer(x, edge_index, edge_attr)
    assert len(kernel_calls) == 6
    edge_index[0] = 3
    captured.replay()
    torch.testing.assert_close(outs, (before, layer(x, edge_index, edge_attr)))


@each_layer
def test_a_loss_on_a_gradient(kind, device, kernel_calls):
    edge_index = torch.tensor([[0, 1, 2, 0, 1], [2, 2, 1, 1, 0]], device=device)

    def use(make):
        layer, x = make(heads=2, edge_dim=3), torch.randn(3, 7, device=device, requires_grad=True)
        out = layer(x, edge_index, torch.randn(5, 3, device=device))
        (force,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        force.square().mean().backward()
        return [x.grad, *(each.grad for name, each in layer.named_parameters() if "bias" not in name)]

    assert_agree(use, device, kind)
    assert kernel_calls


@each_layer
def test_torch_func(kind, graph, device):
    def use(make):
        layer, (x, edge_index) = make(), graph
        edges = as_edges(edge_index, layer)
        slopes = torch.func.jvp(lambda x: layer(x, edge_index), (x,), (x.cos(),))
        loss = torch.func.grad(lambda weights: torch.func.functional_call(layer, weights, (x, edges)).square().sum())
        return slopes, torch.func.grad(lambda x: layer(x, edge_index).sum())(x), loss(dict(layer.named_parameters()))

    assert_agree(use, device, kind)


@each_layer
def test_torch_func_grad_stays_on_the_kernels(kind, graph, device, kernel_calls, monkeypatch):
    """The loss is also on the attention weights."""
    monkeypatch.delattr("warploom.ops.sparse_attention.reference.attend")
    edge_attr = torch.randn(20, 3, device=device)

    def use(make):
        def loss(weights, edge_attr):
            options = {"return_attention_weights": True}
            out, (_, alpha) = torch.func.functional_call(layer, weights, (*graph, edge_attr), options)
            return out.sin().sum() + alpha.square().sum() + layer(*graph, edge_attr).sum()

        layer = make(heads=2, edge_dim=3)
        return torch.func.grad(loss, (0, 1))(dict(layer.named_parameters()), edge_attr)

    assert_agree(use, device, kind)
    assert len(kernel_calls) == 2


def as_edges(edge_index, layer):
    """For our layer, a mask."""
    is_ours = isinstance(layer, LAYERS)
    return SparseMask.from_edge_index(edge_index, 9) if is_ours else edge_index


BEYOND_THE_KERNEL = {
    "max": {"aggr": "max"},
    "reversed": {"flow": "target_to_source"},
    "wide": {"out_channels": 257},
}


@each_layer
@pytest.mark.parametrize("options", BEYOND_THE_KERNEL.values(), ids=BEYOND_THE_KERNEL)
def test_what_the_kernel_lacks_runs_on_pyg_s_path(kind, options, graph, device):
    options, (x, edge_index) = dict(options), graph
    width = options.pop("out_channels", 8)

    def use(make):
        layer = make(7, width, **options)
        return [layer(x, edges) for edges in (edge_index, as_edges(edge_index, layer))]

    assert_agree(use, device, kind)


def test_edge_values_without_a_projection(graph, device):
    assert_agree(lambda make: make()(*graph, torch.randn(20, 1, 8, device=device)), device)


@each_layer
def test_a_hook_on_the_edges_projection_runs(kind, graph, device):
    def use(make):
        layer = make(edge_dim=3)
        layer.lin_edge.register_forward_hook(lambda _module, _inputs, out: out.sin())
        return layer(*graph, torch.randn(20, 3, device=device))

    assert_agree(use, device, kind)


def test_float64(graph, device):
    assert_agree(lambda make: make().double()(graph[0].double(), graph[1]), device)


@each_layer
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("form", ["coo", "csr", "features", "sorted"])
def test_pyg_s_forms_of_edges(kind, form, graph, device, kernel_calls):
    x, edge_index = graph
    edges = {
        "coo": lambda: geometric.utils.to_torch_coo_tensor(edge_index, size=9),
        "csr": lambda: geometric.utils.to_torch_csr_tensor(edge_index, size=9),
        "features": lambda: geometric.utils.to_torch_coo_tensor(edge_index, torch.randn(20, 3, device=device), 9),
        "sorted": lambda: geometric.EdgeIndex(edge_index, sparse_size=(9, 9)).sort_by("col")[0],
    }[form]()

    def use(make):
        layer = make(heads=2, edge_dim=3 if form == "features" else None)
        if form == "features":  # PyG cannot put weights in such a matrix.
            return layer(x, edges), layer(x.cos(), edges)
        _, (returned, weights) = layer(x, edges, return_attention_weights=True)
        returned = geometric.utils.to_edge_index(returned) if form != "sorted" else returned.as_tensor()
        return layer(x, edges), returned, weights

    assert_agree(use, device, kind)
    assert len(kernel_calls) == 2


@pytest.mark.parametrize("when", ["forward_pre", "forward"])
@pytest.mark.parametrize(
    ("kind", "step"),
    [(TransformerConv, "propagate"), (TransformerConv, "message"), (GATConv, "aggregate"), (GATv2Conv, "edge_update")]
)
def test_hooks_run_until_they_are_removed(kind, step, when, graph, device, kernel_calls):
    def use(make):
        layer, seen = make(), []

        def hook(module, inputs, output=None):
            seen.append(module)
            return None if output is None else 2 * output

        with getattr(layer, f"register_{step}_{when}_hook")(hook):
            hooked = layer(*graph)
        assert seen == [layer]
        return hooked, layer(*graph)

    assert_agree(use, device, kind)
    assert len(kernel_calls) == 1


def unchanged(base):
    class Unchanged(base):
        pass

    return Unchanged


def own_message(base):
    class OwnMessage(base):
        def message(self, value_j):
            self._alpha = None
            return value_j.sin()

    return OwnMessage


def own_aggregate(base):
    class OwnAggregate(base):
        def aggregate(self, inputs, index, dim_size):
            return super().aggregate(inputs.sin(), index, dim_size=dim_size)

    return OwnAggregate


def own_update(base):
    class OwnUpdate(base):
        def update(self, inputs):
            return inputs.sin()

    return OwnUpdate


def own_propagate(base):
    class OwnPropagate(base):
        def propagate(self, edge_index, **kwargs):
            return super().propagate(edge_index.flip(0), **kwargs)

    return OwnPropagate


def own_edge_update(base):
    class OwnEdgeUpdate(base):
        def edge_update(self, alpha_j):
            return alpha_j.sin()

    return OwnEdgeUpdate


@pytest.mark.parametrize(
    ("kind", "base"), [
        (TransformerConv, unchanged), (TransformerConv, own_message), (TransformerConv, own_aggregate),
        (TransformerConv, own_update), (TransformerConv, own_propagate), (GATConv, own_edge_update)
    ]
)
def test_subclasses(kind, base, graph, device, kernel_calls):
    assert_agree(lambda make: make(base=base)(*graph), device, kind)
    assert len(kernel_calls) == (base is unchanged)


@each_layer
def test_pyg_generates_its_methods(kind):
    layer = kind(7, 8)
    assert layer.propagate.__module__.endswith(f"pyg_{kind.__name__}_propagate")
    assert kind is TransformerConv or layer.edge_updater.__module__.endswith(f"pyg_{kind.__name__}_edge_updater")


def stack(make):
    layers = [(make(-1, 8), "x, edge_index -> x") for _ in range(2)]
    return geometric.nn.Sequential("x, edge_index", [layers[0], torch.nn.Tanh(), layers[1]])


@each_layer
@pytest.mark.parametrize("algorithm", ["GNNExplainer", "AttentionExplainer"])
def test_explainers(kind, algorithm, graph, device, kernel_calls):
    options = {"epochs": 5} if algorithm == "GNNExplainer" else {}

    def use(make):
        model = stack(make).to(device)
        model(*graph)
        explainer = geometric.explain.Explainer(
            model,
            getattr(geometric.explain, algorithm)(**options), "model",
            {"mode": "regression", "task_level": "node", "return_type": "raw"}, edge_mask_type="object"
        )
        edge_mask = explainer(*graph, index=int(graph[1][1, 0])).edge_mask
        assert edge_mask[0] > 0
        kernel_calls.clear()
        after = model(*graph)
        assert len(kernel_calls) == 2 * isinstance(model[0], kind)
        return edge_mask, after

    assert_agree(use, device, kind)


def test_a_subclass_takes_an_explainer_s_edge_mask(graph):
    x, edge_index = graph
    TransformerConv(7, 8)  # Its base class now has a generated `propagate`.
    layer = unchanged(TransformerConv)(7, 8).to(x.device)
    geometric.explain.algorithm.utils.set_masks(layer, x.new_zeros(20), edge_index, False)
    torch.testing.assert_close(layer(x, edge_index), layer.lin_skip(x))


class Wrapped(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, edge_index):
        return self.layer(x, edge_index)


@pytest.mark.parametrize("way", ["to_hetero", "to_hetero_with_bases", "HeteroConv"])
def test_heterogeneous_graphs(way, device, kernel_calls):
    x = {"a": torch.randn(4, 7, device=device), "b": torch.randn(3, 7, device=device)}
    edges = {
        ("a", "to", "b"): torch.tensor([[0, 3, 2], [1, 1, 2]], device=device),
        ("b", "to", "a"): torch.tensor([[0, 2], [3, 3]], device=device),
    }

    def use(make):
        if way == "HeteroConv":
            model = geometric.nn.HeteroConv({kind: make(-1, 8) for kind in edges})
        elif way == "to_hetero":
            model = geometric.nn.to_hetero(Wrapped(make((-1, -1), 8)), ([*x], [*edges]))
        else:  # PyG's hook takes the heads for the edges, so there must be as many.
            model = geometric.nn.to_hetero_with_bases(Wrapped(make(heads=5)), ([*x], [*edges]), 2)
        return model.to(device)(x, edges)

    assert_agree(use, device)
    assert len(kernel_calls) == (0 if way == "to_hetero_with_bases" else 2)


@each_layer
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_runs_on_the_kernel(kind, clone, graph, device, kernel_calls):
    layer = kind(7, 8).to(device)
    layer.explain = True
    layer.explain = None  # This leaves a bound method on the layer.
    assert torch.equal(clone(layer)(*graph), layer(*graph))
    assert len(kernel_calls) == 2


@each_layer
def test_autocast(kind, graph, device, kernel_calls):
    """The dtypes are PyG's, and the error is at most twice PyG's own."""
    theirs, ours = (each(7, 8, heads=2, edge_dim=3).to(device) for each in (theirs_of(kind), kind))
    ours.load_state_dict(theirs.state_dict())
    arguments = ([graph[0]], graph[1], torch.randn(20, 3, device=device), torch.randn(9, 16))
    exact = outcome(copy.deepcopy(theirs).double(), *arguments)
    with torch.autocast(device, torch.bfloat16):
        assert ours(*graph, arguments[2]).dtype == theirs(*graph, arguments[2]).dtype
        results = outcome(ours, *arguments), outcome(theirs, *arguments)
    errors = [torch.cat([(result[name] - exact[name]).flatten() for name in exact]).norm() for result in results]
    assert errors[0] <= 2 * errors[1]
    assert kernel_calls[0][0][1].dtype == torch.bfloat16


@pytest.mark.parametrize(("kind", "is_mask"), [(TransformerConv, True), (GATConv, False), (GATv2Conv, False)])
def test_one_trace_trains_on_the_kernels_on_any_graph(kind, is_mask, device, monkeypatch):
    """Both take torch's projections, so that they round alike."""
    monkeypatch.setattr(pyg, "project", lambda *_: None)
    layer = kind(7, 8, heads=2, edge_dim=3).to(device)
    compiled = traced(layer, device)
    for nodes, stance in ((9, "default"), (30, "fail_on_recompile")):
        x, edge_index = torch.randn(nodes, 7, device=device), torch.randint(nodes, (2, 2 * nodes + 1), device=device)
        edges = SparseMask.from_edge_index(edge_index, nodes) if is_mask else edge_index
        edge_attr = torch.randn(2 * nodes + 1, 3, device=device)
        with torch.compiler.set_stance(stance):
            outs = [each(x, edges, edge_attr) for each in (compiled, layer)]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            results = [(out, torch.autograd.grad(out.square().sum(), [*layer.parameters()])) for out in outs]
        torch.testing.assert_close(*results)
        assert "warploom::sparse_attention_backward" in {event.name for event in profile.events()}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
@pytest.mark.parametrize("record", [torch.jit.trace, lambda *a: torch.export.export(*a).module()])
def test_a_recorded_layer_follows_its_edges(record, graph, device):
    layer, (x, edge_index) = Wrapped(TransformerConv(7, 8)).to(device), graph
    other = edge_index.flip(0)
    torch.testing.assert_close(record(layer, graph)(x, other), layer(x, other))


@pytest.mark.parametrize("options", [{}, {"aggr": "max"}])
def test_a_mask_of_another_size_is_refused(options):
    mask = SparseMask.from_edge_index(torch.tensor([[0], [1]]), 3)
    with pytest.raises(InputError, match="expected shape"):
        TransformerConv(7, 8, **options)(torch.zeros(2, 7), mask)


@pytest.mark.parametrize(
    ("kind", "options", "edge_index", "edge_attr", "message"), [
        (TransformerConv, {}, [[0], [2]], None, "edge_index: expected values from 0 to 1, got 2"),
        (GATConv, {"edge_dim": 3}, [[-1], [-1]], (1, 3), "edge_index: expected values from 0 to 1, got -1"),
        (GATConv, {}, [0, 1], None, r"edge_index: expected shape \[2, length\], got \[2\]"),
        (GATConv, {"edge_dim": 3}, [[0], [1]], (2, 3), r"edge_attr: expected shape \[1, 3\], got \[2, 3\]"),
        (GATv2Conv, {"edge_dim": 3}, [[0], [1]], (1, 4), r"edge_attr: expected shape \[1, 3\], got \[1, 4\]"),
        (GATv2Conv, {}, [[0], [1]], (1, 3), "edge_attr: expected None, since the layer was made without edge_dim"),
        (TransformerConv, {"edge_dim": 3}, [[0], [1]], None, "edge_attr: expected a tensor, since"),
        (GATv2Conv, {"dropout": 1.5}, [[0], [1]], None, "dropout: expected a number from 0 to 1"),
    ]
)
def test_bad_input_is_named(kind, options, edge_index, edge_attr, message):
    with pytest.raises(InputError, match=f"^{message}"):
        kind(7, 8, **options)(torch.zeros(2, 7), torch.tensor(edge_index), edge_attr and torch.zeros(edge_attr))


def test_without_pyg_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_geometric", None)
    with pytest.raises(ImportError, match=r"needs torch_geometric.*warploom\[graphs\]"):
        runpy.run_path(pyg.__file__)

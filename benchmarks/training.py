"""Training and serving: each piece of work beside what a JAX user would otherwise write."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import jaxhmm as jh
from benchmarks.discrete import build, problem
from benchmarks.harness import Row, measure


def _dynamax():
    # It makes arrays as it is imported, which must not happen inside a trace.
    with jax.ensure_compile_time_eval():
        from dynamax import hidden_markov_model
    return hidden_markov_model


def compare(group, case, ours, peers, wanted, tolerance=1e-2):
    """Times `ours`, and if `wanted` the `peers`, whose answers must be the same."""
    found, seconds, first = measure(ours)
    row = Row(group, case, seconds, first)
    for name, make in peers.items() if wanted else ():
        expected, row.peers[name], _ = measure(make())
        for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
            assert_allclose(a, b, atol=tolerance * np.max(np.abs(b)))
    return row


def ctc_chain(labels):
    """The symbols of the states, and the logarithms of the start, the bands and the end."""
    symbols = jnp.zeros(2 * len(labels) + 1, int).at[1::2].set(labels)
    states, skips = jnp.arange(len(symbols)), symbols != jnp.roll(symbols, -2)
    bands = jnp.log(jnp.stack([states >= 0, states >= 0, skips], 1))
    return symbols, jnp.log(states < 2), bands, jnp.log(states >= len(symbols) - 2)


def scanned_alignment(log_probs, labels):
    symbols, initial, bands, final = ctc_chain(labels)
    scores = log_probs[:, symbols]

    def forward(best, score):
        moved = [jnp.pad(best + bands[:, w], (w, 0), constant_values=-jnp.inf) for w in range(3)]
        stay, step, skip = (x[: len(best)] for x in moved)
        top = jnp.maximum(jnp.maximum(stay, step), skip)
        return top + score, jnp.where(stay == top, 0, jnp.where(step == top, 1, 2))

    best, offsets = jax.lax.scan(forward, initial + scores[0], scores[1:])
    last = jnp.argmax(best + final)
    first, states = jax.lax.scan(lambda s, row: (s - row[s], s), last, offsets, reverse=True)
    return jnp.append(first, states)


def ctc(peers, count, steps, length, vocabulary):
    rng = np.random.default_rng(0)
    logits = jnp.asarray(rng.normal(size=(count, steps, vocabulary)), jnp.float32)
    labels = jnp.asarray(rng.integers(1, vocabulary, (count, length)))

    def solve(call, log_probs, labels):
        symbols, initial, bands, final = ctc_chain(labels)
        return call(initial, jh.trellis.Banded(bands), log_probs[:, symbols], log=True, final=final)

    def loss(logits, labels):
        one = jax.vmap(lambda *data: solve(jh.trellis.log_likelihood, *data))
        return -one(jax.nn.log_softmax(logits), labels).sum()

    def optax_loss(logits, labels):
        import optax

        return optax.ctc_loss(logits, 0 * logits[..., 0], labels, 0.0 * labels).sum()

    def call(function):
        jitted = jax.jit(function)
        return lambda: jitted(logits, labels)

    case = f"{count} × {steps:,}, {2 * length + 1} states"
    theirs = {"optax": lambda: call(jax.value_and_grad(optax_loss))}
    yield compare(
        "Alignment", f"{case}: CTC gradient", call(jax.value_and_grad(loss)), theirs, peers
    )
    ours = call(jax.vmap(lambda *data: solve(jh.trellis.viterbi, *data).states))
    theirs = {"a banded scan": lambda: call(jax.vmap(scanned_alignment))}
    yield compare("Alignment", f"{case}: forced alignment", ours, theirs, peers, tolerance=0.05)


def scores_of(mean, scale, y):
    return jax.scipy.stats.norm.logpdf(y[:, None], mean[None], scale[None]).sum(-1)


def derivatives(peers, steps, states):
    arrays, y = problem(1, steps, states, columns=1)
    (initial, transition, mean, scale), y = map(jnp.asarray, arrays), jnp.asarray(y[0])
    weights = jnp.asarray(np.random.default_rng(0).normal(size=(steps, states)), jnp.float32)
    point = jnp.log(transition), mean

    def ours(logits, mean, y):
        result = build(initial, jax.nn.softmax(logits), mean, scale)
        return result.smooth(y).probs, result.log_likelihood(y)

    def dynamax(logits, mean, y):
        terms = initial, jax.nn.softmax(logits), scores_of(mean, scale, y)
        return _dynamax().hmm_smoother(*terms).smoothed_probs, _dynamax().hmm_filter(
            *terms
        ).marginal_loglik

    def posterior(infer):
        slope = jax.jit(jax.grad(lambda x, y, weights: jnp.sum(weights * infer(*x, y)[0])))
        return lambda: slope(point, y, weights)

    def curvature(infer):
        def product(x, y):
            return jax.jvp(jax.grad(lambda x: infer(*x, y)[1]), (x,), (x,))[1]

        jitted = jax.jit(product)
        return lambda: jitted(point, y)

    for name, work in {"through smoothing": posterior, "Hessian times vector": curvature}.items():
        theirs, case = (
            {"dynamax": lambda work=work: work(dynamax)},
            f"{steps:,}, K = {states}: {name}",
        )
        yield compare("Derivatives of the posterior", case, work(ours), theirs, peers)


def sensors(peers, count, steps, states, em_steps=30):
    arrays, y = problem(count, steps, states, columns=1, spread=2.0)
    start, y = build(arrays[0], arrays[1], 0.7 * arrays[2], 1.5 * arrays[3]), jnp.asarray(y)
    ours = jax.jit(jax.vmap(lambda y: jh.fit_em(start, y, max_steps=em_steps, tol=0)))

    def dynamax():
        peer = _dynamax().DiagonalGaussianHMM(states, 1)
        parameters, properties = peer.initialize(
            initial_probs=start.initial,
            transition_matrix=start.transition,
            emission_means=start.emission.mean,
            emission_scale_diags=start.emission.scale,
        )

        def fit(y):
            def step(carry, _):
                sums, value = jax.vmap(lambda one: peer.e_step(carry[0], one))(y[None])
                return peer.m_step(carry[0], properties, sums, carry[1]), value[0]

            state = peer.initialize_m_step_state(parameters, properties)
            return jax.lax.scan(step, (parameters, state), length=em_steps)[1][-1]

        jitted = jax.jit(jax.vmap(fit))
        return lambda: jitted(y)

    case = f"{count} × {steps:,}, K = {states}: {em_steps} steps of EM"
    # dynamax's priors move its fits a little.
    return compare(
        "Separate fits", case, lambda: ours(y).log_likelihood, {"dynamax": dynamax}, peers, 0.1
    )


def filter_step(peers, states, streams=None):
    arrays, y = problem(streams or 1, 2, states, columns=1)
    hmm, (_, transition, mean, scale) = build(*arrays), map(jnp.asarray, arrays)
    mapped = jax.vmap if streams else lambda function: function
    before, now = (jnp.asarray(x if streams else x[0]) for x in (y[:, :1], y[:, 1:]))
    previous = mapped(hmm.filter)(before)
    step = jax.jit(mapped(lambda previous, y: hmm.filter(y, previous=previous)))

    def ours():
        result = step(previous, now)
        return result.probs, result.log_likelihood

    def by_hand():
        def step(probs, total, y):
            scores = scores_of(mean, scale, y)
            joint = probs @ transition * jnp.exp(scores - scores.max())
            return joint / joint.sum(), total + jnp.log(joint.sum()) + scores.max()

        jitted = jax.jit(mapped(step))
        return lambda: jitted(previous.probs, previous.log_likelihood, now)

    case = f"{streams or 1:,} × 1, K = {states}: a jitted filter step"
    return compare("Streams", case, ours, {"by hand": by_hand}, peers)


def path_stream(steps, chunk, states):
    arrays, y = problem(1, steps, states, columns=1)
    hmm, chunks = build(*arrays), np.split(y[0], steps // chunk)

    def decode():
        stream = jh.PathStream(hmm)
        return np.concatenate([*map(stream.update, chunks), stream.finish()])

    path, seconds, first = measure(decode)
    assert_array_equal(path, hmm.viterbi(y[0]).states)
    return Row(
        "Streams", f"{steps:,} in chunks of {chunk:,}, K = {states}: PathStream", seconds, first
    )


def leapfrog(peers, steps, states):
    """The gradient of a NumPyro model's potential, which is nearly all of a leapfrog step."""
    import numpyro
    from numpyro import distributions as laws

    arrays, y = problem(1, steps, states, columns=1)
    initial, y = arrays[0], jnp.asarray(y[0])

    def dynamax(transition, mean, scale, y):
        return _dynamax().hmm_filter(initial, transition, scores_of(mean, scale, y)).marginal_loglik

    def step(log_likelihood):
        def model(y):
            transition = numpyro.sample("transition", laws.Dirichlet(jnp.ones((states, states))))
            mean = numpyro.sample("mean", laws.Normal(jnp.zeros((states, 1)), 5))
            scale = numpyro.sample("scale", laws.HalfNormal(jnp.ones((states, 1))))
            numpyro.factor("y", log_likelihood(transition, mean, scale, y))

        values = dict(
            zip(["transition", "mean", "scale"], map(jnp.asarray, arrays[1:]), strict=True)
        )
        point = numpyro.infer.util.unconstrain_fn(model, (y,), {}, values)
        slope = jax.value_and_grad(
            lambda x, y: numpyro.infer.util.potential_energy(model, (y,), {}, x)
        )
        jitted = jax.jit(slope)
        return lambda: jitted(point, y)

    ours = step(lambda *terms: build(initial, *terms[:3]).log_likelihood(terms[3]))
    case = f"{steps:,}, K = {states}: a leapfrog step"
    return compare("NumPyro", case, ours, {"dynamax": lambda: step(dynamax)}, peers)


def run(peers):
    for shape in [(16, 300, 40, 30), (4, 1500, 200, 50), (128, 60, 8, 12)]:
        yield from ctc(peers, *shape)
    for shape in [(20_000, 3), (2_000, 8), (20_000, 32)]:
        yield from derivatives(peers, *shape)
    yield from (sensors(peers, *shape) for shape in [(200, 500, 3), (200, 100, 2), (50, 3000, 6)])
    yield from (filter_step(peers, *shape) for shape in [(4,), (50,), (4, 1000)])
    yield from (path_stream(*shape) for shape in [(1_000, 1, 4), (1_000_000, 10_000, 4)])
    if peers:
        yield from (leapfrog(peers, *shape) for shape in [(5_000, 2), (5_000, 5), (100_000, 3)])

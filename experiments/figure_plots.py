"""The figures of a trained run. Each function fills a Page, as a still or as an animation.

Axes: K samples, H observed frames, F future frames, T = H + F, L DCT coefficients, J joints,
C coordinates, A cue width, N graph nodes.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.colors import TwoSlopeNorm
from numpy import ndarray

from beyond.bases import CosineBasis
from beyond.body_frame import BodyFrame
from beyond.residual_diffusion import ResidualDiffusion
from dct import dct, dct_matrix, idct, pad_last_frame
from diffusion import build_mask, spaced_levels
from evaluate import compute_bone_stretch
from experiments.figure_layout import Case, Page, remove_travel
from experiments.figure_windows import find_forward_sign
from support.devices import use_seed
from support.plotting import Scene
from support.rendering import FORECAST, GAZE, INVALID, OBSERVED, TRUTH, Camera

MAX_STRETCH = 10  # per cent: a sample whose bone lengths change by more on average is marked
KNOWN_FRAME_COUNT = 5  # of the in-betweening
ROLLOUT_SECONDS = 8
DENOISING_COLUMNS = 6


def measure_distance(first: ndarray, second: ndarray) -> float:
    """Return the mean Euclidean distance between points (..., C), ignoring those that are NaN."""
    return np.nanmean(np.linalg.norm(first - second, axis=-1))


# Samples ------------------------------------------------------------------------------------------


def draw_samples(page: Page) -> None:
    """GazeMoDiff's supplement, Figs. 3 to 7: context, truth and ten samples for each run."""
    first, cases = page.case, page.cases
    camera = first.fit_pose_camera()
    frame = first.now + min(round(first.fps), first.horizon)  # one second ahead
    page.create_grid(f"Ten samples, scored at {first.format_time(frame)}", [1.5] * len(cases), 1)
    # One panel holds a row's twelve bodies, each shifted one step further to the right.
    step = max(camera.size * (0.8, 0.4))
    center = np.mean(camera.bounds, 0)[0]
    shifts = step * np.arange(12)
    for row, case in enumerate(cases):
        samples = case.forecast(10)  # (K, T, J, C)
        stretch = np.zeros(10)  # (K,)
        distance = np.linalg.norm(samples[:, frame] - case.motion[frame], axis=(1, 2))  # (K,)
        if camera.is_3d and case.body.parents:  # in an image, bone lengths do change
            scored = torch.tensor(samples[None, :, [frame]])
            stretch = compute_bone_stretch(scored, case.batch.past, case.body.parents)[0].numpy()
        panel = page.add_panel(row, 0, case.heading, facecolor="white")
        panel.set_camera(camera, has_floor=False)
        panel.update_datalim(camera.bounds + np.array([shifts[-1], 0]))
        left = center + shifts[2 + distance.argmin()] - step / 2
        panel.axvspan(left, left + step, fc="none", ec=GAZE, lw=2, label="best sample")
        bodies = [(case.past, OBSERVED, "context"), (case.motion, TRUTH, "truth")]
        for sample, error, is_stretched in zip(samples, distance, stretch > MAX_STRETCH):
            label = f"{error:.2f}" + "*" * int(is_stretched)  # red alone fails the colour-blind
            bodies.append((sample, INVALID if is_stretched else FORECAST, label))
        for shift, (poses, color, _) in zip(shifts, bodies):
            offset = shift * np.linalg.pinv(camera.basis)[0]  # (C,)
            panel.draw_body(case.skeleton, remove_travel(poses) + offset, color, 1.8)
        panel.set_xticks(center + shifts, [label for *_, label in bodies])
        if case.rays is not None:
            case.rays = remove_travel(case.rays)
            case.draw_gaze(panel)
    page.add_annotations(
        "Numbers: the L2 distance to the true pose, including any travel, which is not drawn.\n"
        f"Red, with an asterisk: bones stretched by more than {MAX_STRETCH}%.",
        frame,
    )


# Paths from above ---------------------------------------------------------------------------------


def transform_to_top_view(case: Case, points: ndarray) -> ndarray:
    """Transform points (..., 3), so that the body starts at the origin and faces along +y."""
    frame = BodyFrame(case.batch.past, case.body)
    local = (points - frame.origin.numpy().ravel()) @ frame.rotation[0].numpy()
    return find_forward_sign(case.windows) * local


def draw_top_views(page: Page, caption: str) -> None:
    """Draw the paths of 30 samples of each case in one cell of the grid, all at one scale."""
    # The root stands for a whole body. Of a head and a hand, both are drawn.
    joints = slice(2 if page.case.body.joints == 2 else 1)
    cells, points = [], []
    for case in page.cases:
        samples = case.forecast(30)  # (K, T, J, 3)
        motions = transform_to_top_view(case, np.vstack([case.motion[None], samples]))[:, :, joints]
        cells.append((case, motions.swapaxes(1, 2), case.describe_errors(samples)))
        points.append(motions.reshape(-1, 3))
        if case.rays is not None:
            case.rays = transform_to_top_view(case, case.rays)
            points.append(case.rays[-1])
    camera = Camera(np.vstack(points), 0, np.pi / 2)
    now = case.now
    heading = ""
    for index, (case, paths, errors) in enumerate(cells):  # paths is (1 + K, joints, T, 3)
        row, column = divmod(index, page.grid.ncols)
        is_new = case.heading != heading or not column
        heading = case.heading
        panel = page.add_panel(row, column, heading * is_new, xlabel=errors)
        panel.set_camera(camera)
        line_width = 3 / len(paths) ** 0.3
        panel.draw_paths(paths[1:], FORECAST, line_width, now, 5, alpha=0.7, label="forecast")
        panel.draw_paths(paths[0], TRUTH, 2.8, now, 8, label="truth")
        panel.draw_paths(paths[0, :, : now + 1], OBSERVED, 2.8, 0, 8, label="observed")
        case.draw_gaze(panel)
    names = " and ".join(case.joint_names[joints])
    last = page.frame_count - 1
    view = f"Top view: the path of {names}, up to {case.format_time(last)}."
    page.add_annotations(
        f"{view} Errors in metres, over all joints and samples.{caption}",
        last,
        f"grid: {camera.grid_step:g} m",
    )


def draw_paths(page: Page) -> None:
    """A row for each run, and a column for each window."""
    rows = len({id(case.run) for case in page.cases})
    page.create_grid("The paths of 30 samples", [2.1] * rows, len(page.cases) // rows)
    draw_top_views(page, "")


def draw_gaze(page: Page) -> None:
    """One window, forecast by runs with and without a cue."""
    page.create_grid("One test window, with and without the cue", [3.2], len(page.cases))
    draw_top_views(page, f"\n{page.window_rule}")


# Affect -------------------------------------------------------------------------------------------


def draw_affect(page: Page) -> None:
    """The affect paper's case study (section 4.8): real, shuffled and random affect."""
    first, cases = page.case, page.cases
    protocol = "swapped at test time" if first.run is cases[-1].run else "one run each"
    page.create_grid(f"One past, different cues ({protocol})", [1.2, 0.8, 2.2, 1], len(cases))
    forecasts = np.vstack([case.forecast(1) for case in cases])  # (cases, T, J, C)
    gates = np.array([case.run.gates(*case.batch[:2]) for case in cases])[:, 0]  # (cases, H)

    # All columns also contain every joint in which a forecast differs much from the truth, even
    # outside the image, and no joint is drawn faint.
    difference = abs(forecasts - first.motion).max((0, 1, 3))  # (J,)
    differing = np.vstack([first.motion, *forecasts])[:, difference >= 0.5 * difference.max()]

    key = str(first.body.cue_key)
    cue_dim = first.body.cue_dim
    names = first.windows.clips[0].channel_names.get(key) or [f"{key}[{i}]" for i in range(cue_dim)]
    color_limits = np.nanpercentile(first.windows.cue, [20, 99.5])
    stride = cue_dim // 10 + 1  # of the channel names
    for column, (case, forecast, gate) in enumerate(zip(cases, forecasts, gates)):
        panel = page.add_panel(0, column, case.windows.cue_label, xticks=[])
        panel.imshow(case.cue.T, "BuGn", aspect="auto", clim=color_limits)
        panel.set_yticks(range(cue_dim)[::stride], names[::stride])

        label = f"observed frame; mean gate {gate.mean():.2f}"
        panel = page.add_panel(1, column, xlabel=label, ylabel="gate g\n(Eq. 3)", xmargin=0)
        panel.plot(gate, color=GAZE, lw=2)
        panel.update_datalim([(0, gates.min()), (0, gates.max())])

        panel = page.add_panel(2, column, xlabel=case.describe_errors(forecast), facecolor="white")
        scene = Scene(case.past, forecast[None, case.now + 1 :], case.truth, **case.options)
        scene.camera = first.camera
        scene.draw_bodies(panel)
        panel.update_datalim(np.vstack([*differing]) @ panel.basis)
        panel.margins(0.02)

        trace_panel = page.add_trace_panel(3, column, forecasts)
        trace_panel.draw_lines([case.extract_trace(case.past)], OBSERVED)
        for motion, color in ((case.motion, TRUTH), (forecast, FORECAST)):
            trace_panel.draw_paths(case.extract_trace(motion), color, 2, case.now)
            panel.draw_paths(motion[:, case.joint], color, 1.4, case.now, ls=":")
    last = page.frame_count - 1
    page.add_annotations(
        "From the top: the observed cue (darker is larger); the gate, the cue's share of a token; "
        f"the pose up to {first.format_time(last)},\nwith one joint's path dotted; that joint's "
        f"trajectory. Errors are in {first.unit}.",
        last,
        first.note.partition("\n")[0],
    )


# Completion ---------------------------------------------------------------------------------------


def draw_completion(page: Page) -> None:
    """Inpainting and rollout: a row for each use, and columns for each run."""
    first, truth = page.case, page.case.truth
    names = [name.lower() for name in first.joint_names]
    hands = [joint for joint, name in enumerate(names) if "wrist" in name or "hand" in name]
    hand = hands[0] if hands else first.joint
    count = min(KNOWN_FRAME_COUNT, (len(truth) + 1) // 2)
    ending, goal = np.nan * np.array([truth, truth])
    ending[-count:] = truth[-count:]
    goal[-1, hand] = truth[-1, hand]
    rollout = max(round(ROLLOUT_SECONDS * first.fps), 2 * len(truth))
    uses = {  # the known values, and the number of frames
        "forecast:\nthe past is known": (None, len(truth)),
        f"in-betweening:\nthe last {count} frames too": (ending, len(truth)),
        f"keyframe:\nthe last {names[hand]} too": (goal, len(truth)),
        "autoregressive\nrollout": (None, rollout),
    }
    columns = 1 if page.is_animated else 4 - len(page.cases)  # for each run
    page.create_grid("Inpainting with no retraining", [1.5] * 4, columns * len(page.cases))
    page.frame_count = len(first.past) + rollout
    for run_index, case in enumerate(page.cases):
        # Eq. 8 needs the DCT basis, which our default recipe replaces (--smooth).
        exact = case.run.settings.smooth
        method = "Least-squares inpainting (ours)" if exact else "Masked completion (Eq. 8)"
        heading = f"{method}\n{case.heading}"
        for row, (use, (known, frames)) in enumerate(uses.items()):
            is_rollout = frames == rollout
            futures = case.forecast(1 if is_rollout else 4, known, frames, exact=exact)[:, -frames:]
            shown_truth = None if is_rollout else truth
            scene = Scene(case.past, futures, shown_truth, known=known, **case.options)
            for column in range(columns):
                frame = case.now + frames * (column + 1) // columns
                label = "" if page.is_animated else scene.format_time(frame)
                cell = row, run_index * columns + column
                panel = page.add_panel(*cell, heading, ylabel=use, facecolor="w")
                scene.draw_bodies(panel)
                page.still_frames[panel] = frame
                if column == columns - 1 and not is_rollout:
                    free_truth = np.where(np.isnan(scene.known[-frames:]), truth, np.nan)
                    label += f"  MPJPE {measure_distance(futures, free_truth):.3f}"
                    if known is not None and not exact:
                        label += f"\nat known joints {measure_distance(futures, known):.3f}"
                panel.set_xlabel(label)
                heading = ""
    page.timeline = scene
    page.add_annotations(
        f"MPJPE, in {first.unit}, is the samples' mean over the joints that are not known. Least "
        "squares meets the known ones\nby construction. Eq. 8 ends with a truncated DCT, which "
        "need not, so its error there is given too."
    )


# DCT ----------------------------------------------------------------------------------------------


def draw_dct(page: Page) -> None:
    """A true motion, reconstructed from its first 1, 3, 10 and all DCT coefficients."""
    case = page.case
    motion = page.case.motion
    frames = page.frame_count
    bases = [dct_matrix(frames, count) for count in sorted({1, 3, 10, frames}) if count <= frames]
    motions = np.array([idct(dct(torch.tensor(motion), basis), basis).numpy() for basis in bases])
    page.create_grid("A motion from its first L DCT coefficients", [0.5, 1.9, 0.9], len(bases))
    for column, (basis, poses) in enumerate(zip(bases, motions)):
        heading = f"L = {len(basis)}" + " (all)" * (len(basis) == frames)
        panel = page.add_panel(0, column, heading, ylabel="basis", xticks=[], yticks=[], xmargin=0)
        panel.plot(basis.T.numpy(), color=FORECAST, lw=1.6 / len(basis) ** 0.5)
        label = f"MPJPE {measure_distance(poses, motion):.3f} {case.unit}"
        panel = page.add_panel(1, column, xlabel=label, facecolor="white")
        panel.set_camera(case.fit_pose_camera(), has_floor=False)
        panel.draw_body(case.skeleton, remove_travel(motion), TRUTH, 4, 0.5, "truth")
        panel.draw_body(case.skeleton, remove_travel(poses), FORECAST, label="reconstruction")
        panel = page.add_trace_panel(2, column, motions)
        panel.draw_lines([case.extract_trace(motion)], TRUTH, 4, alpha=0.5)
        panel.draw_lines([case.extract_trace(poses)], FORECAST)
    caption = "From the top: the cosines that are kept; the pose; one coordinate."
    page.add_annotations(caption, case.now)


# Denoising ----------------------------------------------------------------------------------------


@torch.no_grad()
def record_denoising(case: Case, samples: int, steps: int | None) -> tuple[ndarray, ndarray]:
    """Return Alg. 2's coefficients (1 + steps, K, L, J C) and motions (1 + steps, K, T, J, C)."""
    model = case.run.model
    device = case.run.device
    observe = len(case.past)
    network = model.network
    sampling = replace(case.sampling, sample_steps=steps, starts=False)
    options = next(model.plan_calls(sampling))
    frame, past, cue = model.transform_inputs(*case.batch.to(device)[:2])
    if isinstance(network, ResidualDiffusion):
        basis = network.scaled_basis
        reference = network.reference(past)
    else:
        basis = CosineBasis(observe, len(case.truth), len(network.basis), case.body).to(device)
        reference = 0 * pad_last_frame(past, network.frames)
    x_known, M = build_mask(past - reference[:, :observe], None, network.frames)
    guess_clean = partial(network.guess_clean, condition=network.condition(past, cue))
    arguments = basis.encode_motion(x_known), M, guess_clean, spaced_levels(options["steps"])
    with use_seed(sampling.seed, device):
        y = options["temperature"] * torch.randn(1, samples, *basis.scale.shape, device=device)
        y = torch.cat([y, *network.denoise(y, *arguments, sampling.eta)])
    motions = frame.restore_world((basis.decode_motion(y) + reference)[None])[0].cpu().numpy()
    motions[:, :, :observe] = case.past
    return y.flatten(3).cpu().numpy(), motions


def draw_denoising(page: Page) -> None:
    """A still follows one sample across the page. A GIF denoises several, and then plays them."""
    case = page.case
    steps = page.case.sampling.sample_steps
    end = page.frame_count - 1
    # Each column has a heading, a sample, and for each frame of the figure a step and a time.
    if page.is_animated:  # more steps than the run's own can make its samples alike
        coefficients, motions = record_denoising(case, DENOISING_COLUMNS, steps)
        last = len(motions) - 1
        schedule = [(min(frame * (last + 1) // 90, last), end) for frame in range(105)]
        schedule += [(last, frame) for frame in range(end + 1)]
        columns = [(f"sample {k + 1}", k, schedule) for k in range(DENOISING_COLUMNS)]
    else:  # noise hides the motion until late, so the late steps get more of the columns
        coefficients, motions = record_denoising(case, 1, steps or 100)
        last = len(motions) - 1
        shown = sorted({round(last * (1 - x**2.5)) for x in np.linspace(1, 0, DENOISING_COLUMNS)})
        columns = [(f"step {step}" if step else "pure noise", 0, [(step, end)]) for step in shown]

    is_3d = case.camera.is_3d
    page.create_grid("The reverse diffusion process", [0.7, 1.6, 0.8] + [1.2] * is_3d, len(columns))
    for column, (heading, k, schedule) in enumerate(columns):
        step_indices, times = np.transpose(schedule)
        panel = page.add_panel(0, column, heading, ylabel="coefficients", xticks=[], yticks=[])
        image = panel.imshow(coefficients[0, k], "RdBu", aspect="auto", clim=(-3, 3))
        panel.updates[image] = image.set_data, coefficients[step_indices, k]
        panel = page.add_panel(1, column, ylabel="pose")
        panel.set_camera(case.fit_pose_camera(), has_floor=False)
        panel.draw_body(case.skeleton, remove_travel(motions[step_indices, k, times]), FORECAST)
        text = panel.text(0.04, 0.02, "", size=8, transform=panel.transAxes, animated=True)
        labels = [f"step {step}, {case.format_time(time)}" for step, time in schedule]
        panel.updates[text] = text.set_text, labels
        panel = page.add_trace_panel(2, column, motions[last - last // 10])
        panel.draw_lines(case.extract_trace(motions[step_indices, k]), FORECAST, label="sample")
        panel.draw_lines([case.extract_trace(case.past)], OBSERVED, label="observed")
        if is_3d:
            paths = transform_to_top_view(case, motions[..., 0, :])  # (1 + steps, K, T, 3)
            panel = page.add_panel(3, column, ylabel="root's path,\ntop view")
            panel.set_camera(Camera(paths[-1], 0, np.pi / 2))
            panel.draw_lines([paths[step, k, : time + 1] for step, time in schedule], FORECAST)
            panel.draw_lines([paths[0, 0, : case.now + 1]], OBSERVED)
    page.frame_count = len(schedule)
    page.timeline = None
    page.add_annotations(
        f"{case.heading}, without post-processing.\n"
        "Top row: each coordinate (across) has L coefficients (down)."
    )


# Attention ----------------------------------------------------------------------------------------


def record_attention(case: Case) -> dict[str, ndarray]:
    """Return the spatial (N, N) and temporal (L, L) weights, averaged over layers and heads."""
    weights: dict[str, list] = {"spatial": [], "temporal": []}
    graph = case.run.model.get_submodule("network.fusion.fusion")
    kinds = {module: name.split(".")[-1] for name, module in graph.named_modules()}

    def record_weights(module: Any, inputs: tuple) -> None:
        weights[kinds[module]].append(module.compute_attention(inputs[0].flatten(2)))

    hooks = [m.register_forward_pre_hook(record_weights) for m in kinds if kinds[m] in weights]
    case.forecast(1, sample_steps=1)
    for hook in hooks:
        hook.remove()
    return {kind: torch.cat(w).float().mean((0, 1)).cpu().numpy() for kind, w in weights.items()}


def draw_attention(page: Page) -> None:
    """Eq. 4's weights between the nodes ("spatial") and the DCT coefficients ("temporal")."""
    case = page.case
    maps = record_attention(page.case)
    page.create_grid("Graph attention weights", [4.8], 5)
    for kind, columns in {"temporal": slice(3, 5), "spatial": slice(3)}.items():
        panel = page.add_panel(0, columns, f"{kind} attention")
        count = len(maps[kind])
        image = panel.imshow(maps[kind], "BrBG", TwoSlopeNorm(1 / count))
        page.figure.colorbar(image, location="bottom").ax.tick_params(rotation=90)
        panel.locator_params(integer=True)
        panel.yaxis.set_visible(True)
    names = [*case.joint_names, case.body.cue_label]
    ticks = range(count)[:: -1 - count // 27]  # from the end, where the cue is
    labels = [names[tick][-18:] for tick in ticks]
    panel.set_xticks(ticks, labels, rotation=90)
    panel.set_yticks(ticks, labels)
    page.add_annotations(
        "A row attends to the columns, which are nodes (spatial) or DCT coefficients (temporal).\n"
        "White is uniform attention. The weights are means over the fusion's layers and heads.\n"
        "Stripes are expected: within a head, Eq. 4 makes all rows rank the columns alike."
    )

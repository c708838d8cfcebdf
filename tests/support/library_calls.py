"""Gives other libraries our arrays and then NumPy's, compares results and arguments, and prints how many calls."""

import importlib
import io
import sys
import warnings

import numpy as np

import tensorbroker as tb
import tensorbroker.numpy as tnp

MODULES = """
h5py pandas PIL.Image scipy.ndimage scipy.stats skimage.morphology skimage.segmentation sklearn.cluster
sklearn.linear_model sklearn.model_selection
"""
CALLS = """
skimage.morphology.erosion(image) | skimage.morphology.skeletonize(image > 0.3)
skimage.segmentation.watershed(image)
skimage.segmentation.find_boundaries((image * 3).astype(int)) | skimage.util.view_as_windows(image, 3)
scipy.ndimage.uniform_filter(image, 3, output=table[:, :3].repeat(len(image), 1)[: len(image), : len(image)])
(scipy.ndimage.gaussian_filter(image.T.copy(), 2, output=image), 0)[1] | scipy.special.erf(v, out=v)
scipy.stats.bootstrap((v[:30],), np.mean, n_resamples=20, rng=np.random.default_rng(1)).standard_error
scipy.sparse.random(9, 9, 0.3, rng=np.random.default_rng(1)).toarray() | scipy.linalg.solve(image, image[0])
sklearn.cluster.KMeans(3, n_init=1, random_state=np.random.RandomState(0)).fit(table).inertia_
sklearn.preprocessing.StandardScaler(copy=False).fit_transform(table)
sklearn.model_selection.GridSearchCV(sklearn.linear_model.Ridge(), {"alpha": v[:3] ** 2}).fit(table, v).best_score_
frame.groupby(keys).sum() | frame.set_index(keys).sort_index(kind="stable") | frame.iloc[mask] | frame[0].iloc[mask]
pandas.factorize(keys)[0] | pandas.Index(v).is_unique | pandas.cut(v, 3).codes | frame[0].isin(v[:5])
frame.assign(k=keys).groupby("k").mean() | pandas.Series(keys).astype(str).str.len() | np.mean(frame, 0)
PIL.Image.fromarray((image * 255).astype("uint8")) | PIL.Image.fromarray((image * 255).astype("uint8").T)
stored[mask] | stored[np.array([0, 2])] | io.BytesIO(bytes(64)).readinto(v)
"""


def compare(names, side):
    rng, count = np.random.default_rng(0), side**2
    hosts = {"v": rng.normal(size=count), "keys": rng.integers(3, size=count), "mask": rng.random(count) > 0.5}
    hosts |= {"table": rng.normal(size=(count, 3)), "image": rng.random((side, side))}
    names["frame"] = names["pandas"].DataFrame(hosts["table"])
    names["stored"] = names["h5py"].File(io.BytesIO(), "w").create_dataset("v", data=hosts["v"])
    calls = [call for line in CALLS.strip().splitlines() for call in line.split(" | ")]
    for call in calls:
        given = [{name: xp.array(x) * (xp.array(x) == x) for name, x in hosts.items()} for xp in (tnp, np)]
        ours, theirs = (eval(call, names | arrays | {"np": xp}) for xp, arrays in zip((tnp, np), given))
        np.testing.assert_allclose(np.asarray(ours, float), np.asarray(theirs, float), err_msg=call)
        for name in hosts:
            np.testing.assert_allclose((given[0][name] * 1).numpy(), given[1][name], atol=1e-12, err_msg=call)
    return len(calls)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    packages = {importlib.import_module(name).__name__.partition(".")[0] for name in MODULES.split()}
    with tb.connect(sys.argv[1], backend="cpu"):
        print(sum(compare({name: sys.modules[name] for name in (*packages, "io")}, side) for side in (6, 80)))

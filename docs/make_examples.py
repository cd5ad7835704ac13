"""Write the generated files that the manual's commands use, into examples/."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

from pnpscale.data.phantoms import generate
from pnpscale.decode.labels import Label
from pnpscale.decode.volumes import write_mask

random, root = np.random.default_rng(0), Path("examples")
NOTES = ("Feels well.", "Slept well and has no pain.", "Coughs at night.", "Short of breath on the stairs.")


def place(name: str) -> Path:
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    return root / name


def write_table(name: str, rows: list[dict[str, object]]) -> None:
    with place(name).open("w", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)


def write_images(name: str, count: int) -> None:
    """`name` is filled in with each image's class and number. A table beside them says more of each."""
    phantoms, rows = generate(count, random), []
    for at in np.flatnonzero(phantoms.labels != Label.AMBIGUOUS):
        found = {"lesion": int(phantoms.labels[at]), "halo": int(phantoms.halos[at])}
        path = place(name.format(kind="lesion" if found["lesion"] else "healthy", number=f"{at:04}"))
        Image.fromarray(phantoms.images[at]).save(path)
        rows.append({"image": path.name, **found, "sex": random.choice(["F", "M"])})
    write_table(f"{name.partition('/')[0]}.csv", rows)


def patient() -> dict[str, object]:
    ill = int(random.random() < 0.4)
    return {
        "age": round(random.normal(50 + 12 * ill, 10)),
        "pulse": round(random.normal(70 + 15 * ill, 8)),
        "smoker": "yes" if random.random() < 0.2 + 0.4 * ill else "no",
        "note": f"{NOTES[random.integers(3) + ill]} Seen on day {random.integers(1, 366)}.",
        "outcome": "ill" if ill else "well",
    }


def write_scan(image: str, mask: str | None = None) -> None:
    """A ball with a brighter core, in noise."""
    distance = np.linalg.norm(np.indices((16, 16, 16)).T - random.uniform(5, 11, 3), axis=-1)
    values, grid = np.add(distance < 4.5, distance < 2.5, dtype=np.uint8), np.eye(3, 4)[::-1]
    write_mask(str(place(image)), random.normal(values + 3, 0.5).astype(np.float32), grid)
    if mask:
        write_mask(str(place(mask)), values, grid)


write_images("lesions/{kind}/{number}.png", 1000)
write_images("other_site/{number}.png", 400)
write_images("new_images/{number}.png", 50)
write_table("patients.csv", [patient() for _ in range(1000)])
write_table("new_patients.csv", [patient() | {"outcome": ""} for _ in range(50)])
for number in range(30):
    write_scan(f"scans/imagesTr/{number}.nii.gz", f"scans/labelsTr/{number}.nii.gz")
write_scan("new_scans/first.nii.gz")

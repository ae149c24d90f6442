"""Fetch 10,605 film-review sentences, each with the mean rating that people gave it.

The ratings are C.J. Hutto and Eric Gilbert's (ICWSM 2014, MIT licence), of sentences that Bo Pang and Lillian Lee
collected. They ship in the source archive of vaderSentiment, which pip fetches from whatever index it is set to use.

    python benchmark/recipes/fetch_ratings.py data/movie_reviews.tsv
"""

import argparse
import hashlib
import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

SHA256 = "5d7c06e027fc8b99238edb0d53d970cf97066ef97654009890b83703849632f9"


def download() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        # Given the hash, pip checks it before it runs the archive's setup.py.
        requirements = Path(folder, "requirements.txt")
        requirements.write_text(f"vaderSentiment==3.3.2 --hash=sha256:{SHA256}\n")
        options = ["--no-deps", "--no-binary", "vaderSentiment", "--requirement", str(requirements), "--dest", folder]
        result = subprocess.run([sys.executable, "-m", "pip", "download", *options], capture_output=True, text=True)
        if result.returncode:
            cause = next((line for line in result.stderr.splitlines() if "error" in line.lower()), "pip failed")
            raise ValueError(f"cannot download vaderSentiment 3.3.2 ({cause}); check the connection and pip's index")
        return next(Path(folder).glob("*.tar.gz")).read_bytes()


def member(archive: bytes, name: str) -> bytes:
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        file = tar.extractfile(next(entry for entry in tar if Path(entry.name).name == name))
        assert file is not None
        return file.read()


def extract_ratings(archive: bytes) -> bytes:
    if hashlib.sha256(archive).hexdigest() != SHA256:
        raise ValueError("the downloaded archive has the wrong SHA-256; check pip's index, and try again")
    return member(member(archive, "hutto_ICWSM_2014.tar.gz"), "movieReviewSnippets_GroundTruth.txt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="file to write: id, rating and sentence, separated by tabs")
    output = parser.parse_args().output
    try:
        if output.exists():
            raise ValueError(f"{output} already exists; remove it, or choose another file")
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as drafts:
            Path(drafts, output.name).write_bytes(extract_ratings(download()))
            Path(drafts, output.name).rename(output)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    print(f"Saved {output}: ratings by Hutto and Gilbert (ICWSM 2014), MIT licence")


if __name__ == "__main__":
    main()

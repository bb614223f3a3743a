# Sourced, at the root, by the scripts that build a crate outside the checkout. It gives them `$scratch`, a folder that
# goes when they end, and `$repository`, a git repository in it. It starts the crate in `$scratch/outside`, for
# the workspace that `$here` names.
scratch=$(mktemp -d)
repository=$scratch/roctane-outside-$$
trap 'rm -rf "$scratch" "${CARGO_HOME:-$HOME/.cargo}"/git/{db,checkouts}/"${repository##*/}"-*' EXIT

# A repository of its own holds what is not yet committed, and needs no history.
git init --quiet "$repository"
comm -z -23 <(git ls-files -z --cached --others --exclude-standard | sort -z) <(git ls-files -z --deleted | sort -z) |
    xargs -0 cp --parents -t "$repository"
git -C "$repository" add --all
git -C "$repository" -c user.name=test -c user.email=test@example.invalid commit --quiet --message "The working tree"

mkdir -p "$scratch/outside/src"
# With the same versions, features and profile, most dependencies are already built.
cp "$here/Cargo.lock" "$scratch/outside"
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$here/target} ROCTANE_DEVICE=sim:gfx1100 ROCTANE_CACHE_DIR=$PWD/target/test-kernels

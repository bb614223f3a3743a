# Sourced, at the root, by the scripts that build a crate outside the checkout. It gives them `$scratch`, a folder that
# goes when they end, and `$repository`, a git repository in it. It starts the crate in `$scratch/outside`, for
# the workspace that `$here` names.
scratch=$(mktemp -d)
repository=$scratch/roctane-outside-$$
trap 'rm -rf "$scratch" "${CARGO_HOME:-$HOME/.cargo}"/git/{db,checkouts}/{roctane-outside,candle}-$$-*' EXIT

# Makes a folder a git repository of one commit.
commit_all() {
    git init --quiet "$1"
    git -C "$1" add --all
    git -C "$1" -c user.name=test -c user.email=test@example.invalid commit --quiet --message "The working tree"
}

# A repository of its own holds what is not yet committed, and needs no history.
mkdir "$repository"
comm -z -23 <(git ls-files -z --cached --others --exclude-standard | sort -z) <(git ls-files -z --deleted | sort -z) |
    xargs -0 cp --parents -t "$repository"
commit_all "$repository"

mkdir -p "$scratch/outside/src"
# With the same versions, features and profile, most dependencies are already built.
cp "$here/Cargo.lock" "$scratch/outside"
profiles=$(sed -n '/^\[profile/,$p' "$here/Cargo.toml")
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$here/target} ROCTANE_DEVICE=sim:gfx1100 ROCTANE_CACHE_DIR=$PWD/target/test-kernels

# Unpacks a crate as `$scratch/NAME-VERSION`.
unpack() {
    (cd "$scratch" && cargo info --quiet "$1@$2" >/dev/null)
    local archives=("${CARGO_HOME:-$HOME/.cargo}"/registry/cache/*/"$1-$2.crate")
    tar -xf "${archives[0]}" -C "$scratch"
}

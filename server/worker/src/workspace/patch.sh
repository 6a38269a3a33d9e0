#!/bin/bash
# Prints everything that has changed in the current folder since the commit $1, as a patch for `git apply`.
#
# An agent may have done anything to its repository's configuration, and may be using its index right now. So Git works
# in a repository of its own under $TMPDIR, which borrows the agent's objects and starts from a copy of its index.
set -euo pipefail
# File names are bytes. In a UTF-8 locale, `read` loses the name after one that ends in half a character.
export LC_ALL=C

format=sha1
((${#1} == 64)) && format=sha256

# changes PREFIX [COMMIT]: for the repository in the current folder. Without a commit, all of its files are new.
changes() {
  local prefix=$1 base=${2:-} theirs entry path pin nested=()
  GIT_DIR=$(mktemp -d)
  export GIT_DIR GIT_WORK_TREE=$PWD
  git init --quiet --template= --object-format=$format
  theirs=$(realpath "$(git rev-parse --resolve-git-dir .git)")
  # A linked worktree has an index of its own, and shares the rest.
  local common=$theirs
  [[ -f $theirs/commondir ]] && common=$(cd "$theirs" && realpath "$(<commondir)")
  echo "$common/objects" >"$GIT_DIR/objects/info/alternates"
  ln -s "$common/info" "$GIT_DIR/info"
  base=${base:-$(git hash-object -t tree /dev/null)}

  local git=(git -c core.fsync=none -c core.safecrlf=false)
  [[ -d $common/lfs ]] && git+=(-c 'filter.lfs.process=git-lfs filter-process')
  # Their index spares reading every file, and knows of ignored files that were added all the same.
  cp -p "$theirs"/index "$theirs"/sharedindex.* "$GIT_DIR" 2>/dev/null || true
  if [[ ! -f $GIT_DIR/index ]] || ! "${git[@]}" update-index -q --unmerged --refresh >/dev/null; then
    rm -f "$GIT_DIR/index"
    git read-tree "$base"
  fi
  "${git[@]}" add --update

  git ls-files -z --others --exclude-standard >"$GIT_DIR/others"
  while IFS= read -r -d '' path; do
    if [[ $path == */ ]]; then
      nested+=("${path%/}")
    elif [[ -L $path || -r $path ]]; then
      printf '%s\0' "$path"
    else
      echo "$prefix$path cannot be read, so it is left out" >&2
    fi
  done <"$GIT_DIR/others" >"$GIT_DIR/new"
  [[ -s $GIT_DIR/new ]] && "${git[@]}" update-index -z --add --remove --replace --stdin <"$GIT_DIR/new"

  if [[ -d $common/lfs ]]; then
    # A pointer to an object that no server has would be of no use, so changed files go in whole.
    git diff-index -z --cached --name-only --diff-filter=AM "$base" -- ':(attr:filter=lfs)' |
      xargs -0 -r git --literal-pathspecs add --renormalize --
  fi

  # Git sees an inner repository as one commit ID. Only a submodule of the source is worth that to anyone.
  declare -A pins=()
  while IFS= read -r -d '' entry; do
    path=${entry#*$'\t'}
    nested+=("$path")
    pin=$(git --literal-pathspecs ls-tree "$base" -- "$path")
    if [[ $pin == 160000* ]]; then
      pin=${pin#160000 commit }
      pins[$path]=${pin%%$'\t'*}
    else
      git update-index --force-remove -- "$path"
    fi
  done < <(git ls-files -z --stage | grep -az ^160000)

  git diff-index --cached --binary --patch --src-prefix="a/$prefix" --dst-prefix="b/$prefix" "$base" --
  for path in "${nested[@]}"; do
    [[ -e $path/.git && ! -L $path ]] || continue
    (
      cd "./$path"
      changes "$prefix$path/" "${pins[$path]:-}"
    )
  done
}

changes "" "$1"

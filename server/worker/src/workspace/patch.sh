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

# changes PREFIX COMMIT: for the repository in the current folder, and then for its submodules.
changes() {
  local prefix=$1 base=$2 theirs filtered path
  local -A pins=()
  borrow_repository
  [[ -n $prefix ]] || tell_of_other_work &
  uncover_files
  stage_files
  for path in "${!pins[@]}"; do
    git rev-parse --resolve-git-dir "$path/.git" &>/dev/null || unset 'pins[$path]'
  done
  ((${#pins[@]} == 0)) || git update-index -- "${!pins[@]}"
  # Git reads the files again, which takes no memory. In an empty folder it reads its own copies, which hold still.
  git -C "${FROM_COPIES:+$GIT_DIR/refs}" --work-tree=. \
    diff-index --cached --binary --patch --src-prefix="a/$prefix" --dst-prefix="b/$prefix" "$base" --
  for path in "${!pins[@]}"; do
    (
      cd "./$path"
      changes "$prefix$path/" "${pins[$path]}"
    )
  done
}

borrow_repository() {
  # Each submodule has a subshell, and so a number, of its own.
  GIT_DIR=$TMPDIR/$BASHPID
  export GIT_DIR GIT_WORK_TREE=$PWD
  mkdir -p "$GIT_DIR"/{objects/info,refs}
  echo "$base" >"$GIT_DIR/HEAD"
  printf '[core]\nrepositoryFormatVersion = 1\n[extensions]\nobjectFormat = %s\n' $format >"$GIT_DIR/config"
  theirs=$PWD/.git
  [[ -d $theirs/objects && -d $theirs/refs && -f $theirs/HEAD ]] || theirs=$(git rev-parse --resolve-git-dir "$theirs")
  echo "$theirs/objects" >"$GIT_DIR/objects/info/alternates"
  ln -s "$theirs/info" "$GIT_DIR/info"
  filtered=(git -c core.fsync=none -c core.safecrlf=false)
  [[ ! -d $theirs/lfs ]] || filtered+=(-c 'filter.lfs.process=git-lfs filter-process')
  # Their index spares reading every file, and knows of ignored files that were added all the same.
  cp -p "$theirs"/index "$theirs"/sharedindex.* "$GIT_DIR" 2>/dev/null || true
  if [[ ! -f $GIT_DIR/index ]] || ! git ls-files -z -v --stage >"$GIT_DIR/entries"; then
    rm -f "$GIT_DIR/index"
    git read-tree "$base"
    git ls-files -z -v --stage >"$GIT_DIR/entries"
  fi
}

tell_of_other_work() {
  local notice='%(refname) is not checked out, so its commits are only in the archive'
  [[ ! -e $theirs/MERGE_HEAD ]] || echo "a merge is unfinished, so there may be conflict markers" >&2
  GIT_DIR=$theirs exec git for-each-ref --no-merged HEAD --format="$notice" refs/heads refs/stash >&2 2>/dev/null
}

# Undoes what hides a file from Git: a mark in the index, or an inner repository that is no submodule of the source.
uncover_files() {
  local entry pin
  while IFS= read -r -d '' entry; do
    path=${entry#*$'\t'}
    if [[ $entry != ?\ 160000* ]]; then
      # What a sparse checkout leaves out has not been deleted.
      [[ -e $path || $entry != [Ss]* ]] || continue
      git update-index --no-assume-unchanged -- "$path"
      git update-index --no-skip-worktree -- "$path"
    elif pin=$(git --literal-pathspecs ls-tree "$base" -- "$path") && [[ $pin == 160000* && -d $path && ! -L $path ]]; then
      pin=${pin#160000 commit }
      pins[$path]=${pin%%$'\t'*}
    else
      git update-index --force-remove -- "$path"
    fi
  done < <(grep -azE '^([a-zS] |. 160000)' "$GIT_DIR/entries")

  # Git looks into an inner repository once the index has an entry below it. That entry goes again, as deleted.
  list_changes
  while grep -azq '/$' "$GIT_DIR/changes"; do
    while IFS= read -r -d '' entry; do
      git update-index --add --replace --cacheinfo "100644,$(git hash-object /dev/null),${entry:3}.zeroshot-placeholder"
    done < <(grep -az '/$' "$GIT_DIR/changes")
    list_changes
  done
}

list_changes() {
  local status=(--no-optional-locks status --porcelain -z -uall --no-renames --ignore-submodules)
  if { "${filtered[@]}" "${status[@]}" >"$GIT_DIR/changes"; } 2>"$GIT_DIR/complaint"; then
    pass_on_complaint
  else
    insist list_suspects
  fi
}

# Unlike `git status`, this goes by a file's time without reading it.
list_suspects() {
  {
    "${filtered[@]}" diff-files -z --name-only --ignore-submodules &&
      git diff-index -z --cached --name-only --ignore-submodules --diff-filter=D "$base" -- &&
      git ls-files -z --others --exclude-standard
  } | sed -z 's/^/?? /' >"$GIT_DIR/changes"
}

stage_files() {
  sort_out <"$GIT_DIR/changes" >"$GIT_DIR/present" 3>"$GIT_DIR/absent"
  [[ ! -s $GIT_DIR/absent ]] || insist remove_absent
  [[ ! -s $GIT_DIR/present ]] || add_all "$GIT_DIR/present"

  if [[ -d $theirs/lfs ]]; then
    # A pointer to an object that no server has would be of no use, so changed files go in whole.
    git diff-index -z --cached --name-only --diff-filter=AM "$base" -- ':(attr:filter=lfs)' |
      xargs -0 -r git --literal-pathspecs add --renormalize --
  fi
}

remove_absent() {
  git update-index -z --force-remove --stdin <"$GIT_DIR/absent"
}

# In a live run, a file that keeps changing must not cost the whole patch.
add_all() {
  local add=("${filtered[@]}" update-index --add --remove --replace) complaint
  { "${add[@]}" -z --stdin <"$1"; } 2>/dev/null && return
  while rm -f "$GIT_DIR/index.lock" && IFS= read -r -d '' path; do
    complaint=$(insist "${add[@]}" -- "$path" 2>&1) && continue
    if [[ -s $path && $path -ot $GIT_DIR/entries ]]; then
      echo "$complaint" >&2
      return 1
    fi
    echo "$prefix$path keeps changing, so it is left out" >&2
  done <"$1"
}

# Git reads files whenever it compares or writes an index, and any one that shrinks meanwhile kills it with SIGBUS.
insist() {
  local status
  for _ in {1..20}; do
    status=0
    { "$@"; } 2>"$GIT_DIR/complaint" || status=$?
    ((status == 135)) || break
    rm -f "$GIT_DIR/index.lock"
  done
  pass_on_complaint
  return $status
}

pass_on_complaint() {
  [[ ! -s $GIT_DIR/complaint ]] || cat "$GIT_DIR/complaint" >&2
}

# Passes on the paths that Git can store, and writes those that are gone to descriptor 3.
sort_out() {
  local entry folder
  while IFS= read -r -d '' entry; do
    # The index is up to date with it. A file that was only taken out of the index is not gone.
    [[ $entry != [^D]\ * ]] || continue
    path=${entry:3}
    folder=./$path
    while folder=${folder%/*} && [[ $folder != . && ! -L $folder && (-x $folder || ! -d $folder) ]]; do :; done
    if [[ $folder == . && (-L $path || -f $path && -r $path) ]]; then
      printf '%s\0' "$path"
    elif [[ ! -L $folder && ($folder != . || -f $path) ]]; then
      echo "$prefix$path cannot be read, so it is left out" >&2
    else
      printf '%s\0' "$path" >&3
    fi
  done
}

changes "" "$1"
wait

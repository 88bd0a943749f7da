# A tag such as v0.1.0 makes a GitHub release with binaries, image archives, the chart and checksums.
# The image is also pushed if the repository has these:
#   variable IMAGE_REPOSITORY                      such as registry.example.com/team/webhook-tap
#   secrets  REGISTRY_USERNAME, REGISTRY_PASSWORD
name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  RUSTUP_TOOLCHAIN: "1.95"
  IMAGE: ${{ vars.IMAGE_REPOSITORY || 'localhost/webhook-tap' }}

jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Check that the tag, the crate and the chart agree
        run: |
          expect() { grep -qxF "$2" "$1" || { echo "::error file=$1::expected the line $2"; exit 1; }; }
          version=${GITHUB_REF_NAME#v}
          expect Cargo.toml "version = \"$version\""
          expect manifests/chart/Chart.yaml "version: $version"
          expect manifests/chart/Chart.yaml "appVersion: \"$version\""

  build:
    needs: version
    strategy:
      matrix:
        include:
          - {os: linux, arch: amd64, runner: ubuntu-24.04}
          - {os: linux, arch: arm64, runner: ubuntu-24.04-arm}
          - {os: darwin, arch: amd64, runner: macos-15-intel}
          - {os: darwin, arch: arm64, runner: macos-15}
    runs-on: ${{ matrix.runner }}
    env:
      OS: ${{ matrix.os }}
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Compile a static binary
        if: matrix.os == 'linux'
        run: cargo rustc --locked --profile dist --bin webhook-tap -- -C target-feature=+crt-static
      - name: Compile
        if: matrix.os == 'darwin'
        run: cargo build --locked --profile dist
      - name: Run the demo, and pack the binary
        run: |
          target/dist/webhook-tap demo --once
          mkdir dist
          tar -czf "dist/webhook-tap-${GITHUB_REF_NAME#v}-$OS-$ARCH.tar.gz" LICENSE -C target/dist webhook-tap
      - name: Build the image, and run the demo in it
        if: matrix.os == 'linux'
        run: |
          version=${GITHUB_REF_NAME#v}
          archive=dist/webhook-tap-$version-image-$ARCH.tar
          CONTAINER_TOOL=docker scripts/build-image --binary target/dist/webhook-tap --archive "$archive" \
            "$IMAGE:$version-$ARCH"
          docker run --rm --read-only --network none "$IMAGE:$version-$ARCH" demo --once
          gzip "$archive"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}-${{ matrix.arch }}
          path: dist/
          if-no-files-found: error

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Push one image for both architectures
        if: vars.IMAGE_REPOSITORY != ''
        env:
          REGISTRY_USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          version=${GITHUB_REF_NAME#v}
          docker login "${IMAGE%%/*}" --username "$REGISTRY_USERNAME" --password-stdin <<<"$REGISTRY_PASSWORD"
          for arch in amd64 arm64; do
            docker load --input "dist/webhook-tap-$version-image-$arch.tar.gz"
            docker push "$IMAGE:$version-$arch"
          done
          docker buildx imagetools create --tag "$IMAGE:$version" "$IMAGE:$version-amd64" "$IMAGE:$version-arm64"
      - name: Pack the chart, and write the checksums
        run: |
          helm package manifests/chart --destination dist
          cd dist
          sha256sum webhook-tap-* >SHA256SUMS
      - name: Create the release
        env:
          GH_TOKEN: ${{ github.token }}
          PRERELEASE: ${{ contains(github.ref_name, '-') }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes --prerelease="$PRERELEASE"

# A server and 6 devices, each behind its own shaper. Run it with: docker compose up --build
#
# To change a device's channel, edit its shaper's --link below: a preset (wifi, lte, 3g,
# satellite, narrowband, shannon) or figures, as in "{uplink: 500kbit, downlink: 2Mbit}".
# `fedflock testbed` wrote this file from the workflow's `fleet`, and does so again on request.

x-container: &container
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# The shaper owns the network that its device uses, so a restarted device is still shaped.
x-shaper: &shaper
  <<: *container
  image: fedflock-shaper:${FEDFLOCK_TAG:-latest}
  entrypoint: [in-testbed, member, fedflock, shaper, --ready-file, /tmp/ready, --seed, "0"]
  cap_add: [NET_ADMIN]
  depends_on: {results: {condition: service_healthy}}
  volumes:
    - "shared:/shared"

x-device: &device
  <<: *container
  image: fedflock-client:${FEDFLOCK_TAG:-latest}
  user: "10001:10001"
  # A warm laptop, or one on battery, is no reason for an emulated device to decline work.
  entrypoint: [in-testbed, member, fedflock, client, --join-file, /shared/invite,
    --max-temperature, "200", --min-battery, "0"]
  volumes:
    - "shared:/shared"
    - "./fedflock:/workflow:ro"

services:
  # Gives each run a folder on the host, and hands that to you when the run ends.
  results:
    <<: *container
    image: fedflock-shaper:${FEDFLOCK_TAG:-latest}
    build:
      context: "."
      dockerfile: docker/Dockerfile
      target: shaper
      args: [BASE_IMAGE, TORCH_INDEX]
    entrypoint: [keep-results, "10001:10001", "/workflow/demo.yaml", "./runs"]
    cap_add: [CHOWN, DAC_OVERRIDE]
    network_mode: none
    volumes:
      - "shared:/shared"
      - "./fedflock:/workflow:ro"
      - "./runs:/results"

  server:
    <<: *container
    image: fedflock-server:${FEDFLOCK_TAG:-latest}
    build:
      context: "."
      dockerfile: docker/Dockerfile
      target: server
      args: [BASE_IMAGE, TORCH_INDEX]
    user: "10001:10001"
    entrypoint: [in-testbed, server, fedflock, server]
    command:
      - "/workflow/demo.yaml"
      - "--listen=0.0.0.0:7461"
      - "--advertise=server:7461"
      - "--page=0.0.0.0:7462"
      - "--page-open"
      - "--invite-file=/shared/invite"
      - "--out=/shared/out"
      - "--set=join_wait_s=120"
    # The live page. Docker picks a free port unless FEDFLOCK_PAGE_PORT names one.
    ports: ["127.0.0.1:${FEDFLOCK_PAGE_PORT:-}:7462"]
    depends_on: {results: {condition: service_healthy}}
    volumes:
      - "shared:/shared"
      - "./fedflock:/workflow:ro"
      - "./runs:/results"

  shaper-1:
    <<: *shaper
    command: [--device, device-1, --link, "wifi"]
  device-1:
    <<: *device
    build:
      context: "."
      dockerfile: docker/Dockerfile
      target: client
      args: [BASE_IMAGE, TORCH_INDEX]
    command: [--name, device-1, --state, /shared/device-1, --shard, "1", --speed, "300"]
    cpus: 0.5
    network_mode: service:shaper-1
    depends_on: {shaper-1: {condition: service_healthy}}

  shaper-2:
    <<: *shaper
    command: [--device, device-2, --link, "lte"]
  device-2:
    <<: *device
    command: [--name, device-2, --state, /shared/device-2, --shard, "2", --speed, "600"]
    cpus: 0.5
    network_mode: service:shaper-2
    depends_on: {shaper-2: {condition: service_healthy}}

  shaper-3:
    <<: *shaper
    command: [--device, device-3, --link, "wifi"]
  device-3:
    <<: *device
    command: [--name, device-3, --state, /shared/device-3, --shard, "3", --speed, "1500"]
    cpus: 0.5
    network_mode: service:shaper-3
    depends_on: {shaper-3: {condition: service_healthy}}

  shaper-4:
    <<: *shaper
    command: [--device, device-4, --link, "lte"]
  device-4:
    <<: *device
    command: [--name, device-4, --state, /shared/device-4, --shard, "4", --speed, "300"]
    cpus: 0.5
    network_mode: service:shaper-4
    depends_on: {shaper-4: {condition: service_healthy}}

  shaper-5:
    <<: *shaper
    command: [--device, device-5, --link, "wifi"]
  device-5:
    <<: *device
    command: [--name, device-5, --state, /shared/device-5, --shard, "5", --speed, "600"]
    cpus: 0.5
    network_mode: service:shaper-5
    depends_on: {shaper-5: {condition: service_healthy}}

  shaper-6:
    <<: *shaper
    command: [--device, device-6, --link, "3g"]
  device-6:
    <<: *device
    command: [--name, device-6, --state, /shared/device-6, --shard, "6", --speed, "1500"]
    cpus: 0.5
    network_mode: service:shaper-6
    depends_on: {shaper-6: {condition: service_healthy}}

volumes:
  # The invite, the devices' credentials, and the sign that the run has ended.
  shared:

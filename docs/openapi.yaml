openapi: 3.1.0
info:
  title: gpukit agent
  version: "1"
  description: >-
    HTTP on the Unix socket /run/gpukit/api.sock. Whoever can open the socket may use every route.
    The settings and transaction routes are Bottlerocket's. An error is one line of plain text with
    the cause and the remedy. With `Accept: application/json` it is a Problem instead, except for an
    unknown method, or a query or body that cannot be decoded. A connection that is idle for 10 seconds is closed.
paths:
  /:
    get:
      summary: The settings that are set, under a top-level `settings`
      parameters:
        - { name: prefix, in: query, description: What the full names start with., schema: { type: string, minLength: 1 } }
      responses:
        "200":
          description: The matches, or an empty object.
          content:
            application/json:
              schema:
                type: object
                properties:
                  settings: { $ref: "settings.schema.json#/$defs/settings" }
        "400": { $ref: "#/components/responses/BadRequest" }
        "500": { $ref: "#/components/responses/Failed" }
  /settings:
    get:
      summary: The settings that are set
      parameters:
        - $ref: "#/components/parameters/keys"
        - { name: prefix, in: query, description: What the names start with. `keys` outranks it., schema: { type: string, minLength: 1 } }
      responses:
        "200": { $ref: "#/components/responses/Settings" }
        "400": { $ref: "#/components/responses/BadRequest" }
        "404": { description: "Nothing is set, and neither parameter was given." }
        "500": { $ref: "#/components/responses/Failed" }
    patch:
      summary: Add settings to a transaction, which is opened if need be
      parameters:
        - $ref: "#/components/parameters/tx"
      requestBody:
        required: true
        content:
          application/json:
            schema: { $ref: "settings.schema.json#/$defs/settings" }
      responses:
        "204": { description: The settings are pending. }
        "400": { $ref: "#/components/responses/BadRequest" }
        "413": { $ref: "#/components/responses/TooLarge" }
        "429": { $ref: "#/components/responses/TooMany" }
  /settings/keypair:
    patch:
      summary: Add KEY=VALUE pairs to a transaction, which is opened if need be
      parameters:
        - $ref: "#/components/parameters/tx"
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [request_payload]
              properties:
                request_payload: { type: array, items: { type: string } }
      responses:
        "204": { description: The settings are pending. }
        "400": { $ref: "#/components/responses/BadRequest" }
        "413": { $ref: "#/components/responses/TooLarge" }
        "429": { $ref: "#/components/responses/TooMany" }
  /readyz:
    get:
      summary: Whether every service that is switched on is ready
      responses:
        "200": { description: "A line for each service, and its warnings, as text." }
        "503": { description: "A service is starting or has failed. The cause has a line for each service." }
  /tx:
    parameters:
      - $ref: "#/components/parameters/tx"
    get:
      summary: What is pending in a transaction
      responses:
        "200": { $ref: "#/components/responses/Settings" }
        "400": { $ref: "#/components/responses/BadRequest" }
    delete:
      summary: Drop a transaction
      responses:
        "200": { $ref: "#/components/responses/Keys" }
        "400": { $ref: "#/components/responses/BadRequest" }
  /tx/list:
    get:
      summary: The open transactions
      responses:
        "200":
          description: Their names.
          content:
            application/json:
              schema: { type: array, items: { type: string } }
  /tx/commit:
    post:
      summary: Store a transaction's settings, and change no file
      description: The transaction ends even if this fails.
      parameters:
        - $ref: "#/components/parameters/tx"
      responses:
        "200": { $ref: "#/components/responses/Keys" }
        "400": { $ref: "#/components/responses/BadRequest" }
        "422": { $ref: "#/components/responses/NothingPending" }
        "500": { $ref: "#/components/responses/Failed" }
  /tx/apply:
    post:
      summary: Make every file and service follow the stored settings
      description: "`keys` is only validated: all settings are applied. After a failure the store stays as it is."
      parameters:
        - $ref: "#/components/parameters/keys"
      responses:
        "204": { description: The files are written and the services restarted. }
        "400": { $ref: "#/components/responses/BadRequest" }
        "500": { $ref: "#/components/responses/Failed" }
  /tx/commit_and_apply:
    post:
      summary: Change the store, the files and the services together or not at all
      description: The reply comes after the restarts. The transaction ends even if this fails.
      parameters:
        - $ref: "#/components/parameters/tx"
      responses:
        "200": { $ref: "#/components/responses/Keys" }
        "400": { $ref: "#/components/responses/BadRequest" }
        "422": { $ref: "#/components/responses/NothingPending" }
        "500": { $ref: "#/components/responses/Failed" }
  /health:
    get:
      summary: The health of each GPU and MIG device, and the stored events
      responses:
        "200":
          description: What `gpukit health --json` prints.
          content:
            application/json:
              schema: { $ref: "#/components/schemas/Health" }
  /health/clear:
    post:
      summary: End a device's faults, except those that probes still show
      parameters:
        - { name: device, in: query, required: true, description: "An index, a UUID, a PCI address or `all`.", schema: { type: string } }
      responses:
        "200":
          description: The reasons of the faults that have ended, and of those that have not.
          content:
            application/json:
              schema:
                type: object
                properties:
                  cleared: { type: array, items: { type: string } }
                  remaining: { type: array, items: { type: string } }
        "400": { $ref: "#/components/responses/BadRequest" }
        "404": { description: There is no such device. }
        "500": { description: The health state cannot be read or written. }
  /health/release:
    post:
      summary: Stop using the driver, so that it can be unloaded or a GPU reset
      parameters:
        - { name: for, in: query, description: From 100ms to 24h., schema: { type: string, default: 15m } }
      responses:
        "204": { description: No monitor on the node uses NVML. }
        "400": { $ref: "#/components/responses/BadRequest" }
        "500": { description: "The health state cannot be written, or a process is stuck in the driver." }
  /health/resume:
    post:
      summary: End a release
      responses:
        "204": { description: The driver is no longer released. }
        "500": { description: The health state cannot be written. }
  /healthz:
    get:
      summary: Whether the agent runs, whatever the state of the GPUs
      description: Also on the metrics address.
      responses:
        "200": { description: The text `ok`. }
  /metrics:
    get:
      summary: The metrics that monitoring.md lists
      description: Also on the metrics address.
      responses:
        "200": { description: "Prometheus's text format, version 0.0.4." }
components:
  schemas:
    Health:
      type: object
      properties:
        driver_version: { type: [string, "null"] }
        problem:
          description: Why there is no driver version.
          oneOf: [{ $ref: "#/components/schemas/Problem" }, { type: "null" }]
        devices:
          description: Each GPU, followed by its MIG devices.
          type: array
          items: { $ref: "#/components/schemas/Device" }
        events:
          description: Oldest first.
          type: array
          items: { $ref: "#/components/schemas/Event" }
        warnings:
          description: What cannot be watched or stored.
          type: array
          items: { $ref: "#/components/schemas/Problem" }
    Device:
      type: object
      properties:
        uuid: { type: string, description: The PCI address stands in if the UUID was never learnt. }
        index: { type: [string, "null"], description: "`0`, or `0:1` for a MIG device." }
        name: { type: string }
        pci_bus_id: { type: string }
        parent: { type: [string, "null"], description: The UUID of a MIG device's GPU. }
        profile: { type: [string, "null"], description: A MIG device's profile. }
        state: { enum: [healthy, degraded, unhealthy] }
        reason: { type: [string, "null"], description: For people; its wording may change. }
        since: { type: [string, "null"], format: date-time }
        action:
          enum: [wait, check-cooling, check-links, check-access, check-driver, check-fabric-manager, check-ledger, reset-gpu, reboot, inspect-hardware, null]
        fault: { type: [string, "null"], description: "The reason for programs, such as `xid-79` or `heat`." }
    Event:
      type: object
      properties:
        time: { type: string, format: date-time, description: Of the latest repeat. }
        device: { type: [string, "null"], description: A UUID or a PCI address. }
        message: { type: string }
        count: { type: integer }
    Problem:
      type: object
      properties:
        kind:
          description: For programs. A later release may add kinds.
          enum: [invalid-input, damaged, newer-release, not-found, permission-denied, not-writable, timed-out, busy, driver-unavailable, faulty-gpu, refused, unsupported, other]
        cause: { type: string }
        remedy: { type: string }
  parameters:
    tx:
      name: tx
      in: query
      description: The transaction's name.
      schema: { type: string, minLength: 1, maxLength: 255, default: default }
    keys:
      name: keys
      in: query
      description: Full names, joined by commas.
      schema: { type: string, minLength: 1 }
  responses:
    Settings:
      description: Values, with no top-level `settings`.
      content:
        application/json:
          schema: { $ref: "settings.schema.json#/$defs/settings" }
    Keys:
      description: The full names of the transaction's keys, whether their values changed or not.
      content:
        application/json:
          schema: { type: array, items: { type: string } }
    BadRequest:
      description: A parameter, key or value is wrong. Nothing has changed.
    TooLarge:
      description: The body is larger than 256 KiB.
    TooMany:
      description: 64 transactions are open, and each was added to within the last hour.
    NothingPending:
      description: The transaction is not open.
    Failed:
      description: The store is damaged, or a write or restart failed and the change was rolled back.

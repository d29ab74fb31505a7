import { handleRequests } from "../base/host/workers.js";
import { claimAndEncode, type EncodeRequest } from "./shared-chunk.js";

handleRequests((request: EncodeRequest) => {
  for (const slice of request.claims.keys()) claimAndEncode(request, slice, request.thread);
});

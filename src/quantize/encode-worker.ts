import { handleRequests } from "../base/host/workers.js";
import { type Request, tryPiece } from "./shared-chunk.js";

handleRequests((request: Request) => {
  for (const piece of request.claims.keys()) tryPiece(request, piece, request.thread);
});

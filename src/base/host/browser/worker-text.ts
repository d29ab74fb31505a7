/** The browser build defines this as the text of its worker.js. */
declare const WORKER_TEXT: string;

export const workerText: string = WORKER_TEXT;
